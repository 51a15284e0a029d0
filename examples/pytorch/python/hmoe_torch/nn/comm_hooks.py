"""Refuses a communication hook of `DistributedDataParallel` that does not average.

The experts' gradients never pass through the hook, and hmoe scales them to an average. A hook with another
scale would put them out of proportion to the rest. What a hook does shows only in its results, so a sample of
those is compared with the true average.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ..ops.private import member

CommHook = Callable[[Any, dist.GradBucket], Future[Tensor]]

SAMPLE = 2048  # elements of a bucket: enough to average rounding out, and only a few KiB to send
TOLERANCE = 1.02  # above the bias of sums in bfloat16
# Compression changes the gradients' direction, and their length with it. The tolerance is divided by this
# power of the cosine, which adds 8% at a cosine of 0.99, and allows a factor of 2 at 0.92.
COSINE_POWER = 8


def checking_scale(hook: CommHook, group: dist.ProcessGroup) -> CommHook:
    """`hook`, and a check at the end of each backward pass that calls it."""
    check = _ScaleCheck(group)

    @functools.wraps(hook)
    def checked(state: Any, bucket: dist.GradBucket) -> Future[Tensor]:
        return check.observe(bucket, lambda: hook(state, bucket))

    return checked


class _ScaleCheck:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._passes = 0
        self._buckets: list[tuple[Tensor, Future[Tensor]]] = []  # a sample of the input, and the result

    def observe(self, bucket: dist.GradBucket, reduce: Callable[[], Future[Tensor]]) -> Future[Tensor]:
        if not isinstance(bucket, dist.GradBucket):  # the reducer of compiled autograd has none
            return reduce()
        if bucket.index() == 0:
            self._passes += 1
            self._buckets = []
        gradients = bucket.buffer()
        given = _sample(gradients) if not gradients.is_sparse and self._is_due(gradients) else None
        result = reduce()
        if given is not None:
            self._buckets.append((given, result))
        if bucket.is_last() and self._buckets:
            # Queued in two steps, so that it follows the pass's other collective calls on every rank.
            queue = member(
                torch.autograd.Variable, "_execution_engine", "a communication hook"
            ).queue_callback
            queue(lambda: queue(self._judge))
        return result

    def _is_due(self, gradients: Tensor) -> bool:
        """The check waits for a GPU, so there it runs only in passes 1, 2, 4, 8 and so on."""
        if not gradients.is_cuda:
            return True
        return self._passes.bit_count() == 1 and not torch.cuda.is_current_stream_capturing()

    def _judge(self) -> None:
        buckets, self._buckets = self._buckets, []
        inputs = torch.cat([given for given, _ in buckets])
        results = torch.cat([_sample(result.wait()) for _, result in buckets])
        sums = torch.stack([inputs, results])
        dist.all_reduce(sums, group=self._group)  # so that all ranks judge alike
        wanted, got = sums.cpu().double()
        stretch = got.norm() / wanted.norm()
        # It is NaN, and so passes, if the gradients are all zero or have overflowed.
        cosine = wanted.dot(got) / (wanted.norm() * got.norm())
        if max(stretch, 1 / stretch) * cosine**COSINE_POWER > TOLERANCE or cosine * TOLERANCE < -1:
            raise ValueError(
                f"hmoe: the communication hook gives {stretch * cosine.sign():.3g} times the ranks' average "
                "gradient. The experts' gradients do not pass through it, so they would be out of "
                "proportion to the rest. Make the hook average, and scale the loss instead."
            )


def _sample(gradients: Tensor) -> Tensor:
    flat = gradients.detach().flatten()
    return flat[:: max(1, len(flat) // SAMPLE)].to(torch.float32, copy=True)
