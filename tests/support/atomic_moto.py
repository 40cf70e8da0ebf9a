"""moto's server, with each request one indivisible step, as it is on S3.

moto tests a write's condition and then stores it, with no lock held. Left so, two racing writers
can both win, and a read or a listing can meet an object that is half replaced.
"""

import io
import threading

from moto.moto_server.werkzeug_app import (
    DomainDispatcherApplication,
    MotoRequestHandler,
    create_backend_app,
)
from werkzeug.serving import make_server
from werkzeug.wsgi import get_input_stream


def one_at_a_time(application):
    turn = threading.Lock()

    def serve(environ, start_response):
        # The body is received first, so that a stalled client holds up nobody else.
        environ["wsgi.input"] = io.BytesIO(get_input_stream(environ).read())
        with turn:
            return application(environ, start_response)

    return serve


if __name__ == "__main__":
    application = one_at_a_time(DomainDispatcherApplication(create_backend_app))
    server = make_server("127.0.0.1", 0, application, True, request_handler=MotoRequestHandler)
    print(server.port, flush=True)
    server.serve_forever()
