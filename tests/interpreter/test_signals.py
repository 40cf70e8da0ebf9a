import faulthandler
import signal

import pytest

from tffs.plugin import hold_forks

NUMBERS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


@pytest.fixture(autouse=True)
def _restore_handlers():
    before = [signal.getsignal(number) for number in NUMBERS]
    yield
    for number, handler in zip(NUMBERS, before, strict=True):
        signal.signal(number, handler)


def test_each_handler_runs_after_the_outermost_block_even_if_one_raises():
    heard = []

    def handler(number, frame):
        heard.append(number)
        raise SystemExit

    for number in NUMBERS[:2]:
        signal.signal(number, handler)
    with pytest.raises(SystemExit), hold_forks():
        with hold_forks():
            signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        heard.append("end")
    assert heard == ["end", *NUMBERS[:2]]
    assert signal.getsignal(signal.SIGUSR1) is signal.getsignal(signal.SIGUSR2) is handler


def test_ctrl_c_is_not_put_off():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with hold_forks(), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_handler_that_was_set_in_the_block_or_from_c_stays(tmp_path):
    heard = []
    signal.signal(signal.SIGUSR1, print)
    signal.signal(signal.SIGUSR2, lambda number, frame: heard.append(number))
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR2, dump, chain=True)
        with hold_forks():
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.raise_signal(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGUSR2)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN
    assert heard == [signal.SIGUSR2] and __file__ in (tmp_path / "dump").read_text()
