from tests.support.wire import connect, plain_proxy, proxy, transport

__all__ = ["connect", "plain_proxy", "proxy", "transport"]
