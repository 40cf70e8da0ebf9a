"""A link that exists only as events on a clock, for clients that each have a real Controller."""

import heapq
import itertools
import math
import random

from tests.support.filesystems import Clock
from tffs.core.store.attempts import Request
from tffs.core.store.controller import Controller


class Client:
    """Keeps as many requests of `size` bytes open as its limit and its `threads` allow."""

    def __init__(self, link, size, threads, most):
        self.controller = Controller(64, most, link.clock)
        self.size = size
        self.threads = threads
        self.in_flight = self.bytes = 0
        self.limits = []  # After each round.

    @property
    def may_send(self):
        is_one_transfer, controller = self.size >= 1 << 20, self.controller
        allowed = controller.for_one_transfer if is_one_transfer else controller.limit
        return self.in_flight < min(allowed, self.threads)


class SimulatedLink:
    """A request waits for `latency`, and then shares `total` bytes a second with the others.

    `jitter` is the latency's lognormal spread. A `late_share` of the requests take 40 times as
    long to answer. With more than `tolerated` requests open, the store refuses the excess share.
    """

    def __init__(self, latency, each, total, *, jitter=0.1, late_share=0.0, tolerated=math.inf):
        self.latency, self.each, self.total = latency, each, total
        self.jitter, self.late_share, self.tolerated = jitter, late_share, tolerated
        self.clock = Clock()
        self.clients = []
        self.longest_request = 0.0
        self._chance = random.Random(0)
        self._order = itertools.count()
        self._waiting = []  # By the time of the reply.
        self._moving = []  # By what `_moved` will be at the body's end.
        self._moved = 0.0  # The bytes that a body would have moved if it had never ended.

    def join(self, size, threads=math.inf, most=1024):
        self.clients.append(Client(self, size, threads, most))
        self._send(self.clients[-1])
        return self.clients[-1]

    def run(self, seconds):
        """Returns each client's bytes a second."""
        clock, waiting, moving = self.clock, self._waiting, self._moving
        end, before = clock() + seconds, [client.bytes for client in self.clients]
        while clock() < end:
            speed = min(self.each, self.total / (len(moving) or 1))
            to_reply = waiting[0][0] - clock() if waiting else math.inf
            to_finish = (moving[0][0] - self._moved) / speed if moving else math.inf
            clock.tick(min(to_reply, to_finish))
            self._moved += min(to_reply, to_finish) * speed
            if to_reply <= to_finish:
                self._reply(*heapq.heappop(waiting)[1:])
            else:
                self._finish(*heapq.heappop(moving)[2:])
        seconds += clock() - end
        return [
            (each.bytes - old) / seconds for each, old in zip(self.clients, before, strict=True)
        ]

    def _send(self, client):
        while client.may_send:
            client.in_flight += 1
            delay = self.latency * self._chance.lognormvariate(0, self.jitter)
            delay *= 40 if self._chance.random() < self.late_share else 1
            request = Request("read", "s3://bucket/key", sent_at=self.clock())
            heapq.heappush(
                self._waiting, (self.clock() + delay, next(self._order), client, request)
            )

    def _reply(self, order, client, request):
        if self._chance.random() * (len(self._waiting) + len(self._moving)) > self.tolerated:
            client.controller.refused()
            client.in_flight -= 1
            self._send(client)
        else:
            heapq.heappush(self._moving, (self._moved + client.size, order, client, request))

    def _finish(self, client, request):
        self.longest_request = max(self.longest_request, self.clock() - request.sent_at)
        if client.controller.record(request, client.size, client.in_flight):
            client.limits.append(client.controller.limit)
        client.bytes += client.size
        client.in_flight -= 1
        self._send(client)
