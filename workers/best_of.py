"""`best_of`: every sample's deltas wait until all have finished, and the likeliest are passed on."""

from tailrace.plugins.formatter import Delta


class BestOf:
    """Holds the deltas of one request that has more samples than choices."""

    def __init__(self, num_prompts: int, num_samples: int, n: int) -> None:
        self._deltas: list[list[Delta]] = [[] for _ in range(num_prompts * num_samples)]
        self._num_samples = num_samples
        self._n = n

    def hold(self, delta: Delta) -> None:
        self._deltas[delta.index].append(delta)

    def winners(self) -> list[Delta]:
        """The deltas of each prompt's `n` best samples, by cumulative logprob, numbered anew."""
        chosen = []
        for start in range(0, len(self._deltas), self._num_samples):
            samples = self._deltas[start : start + self._num_samples]
            chosen += sorted(samples, key=cumulative_logprob, reverse=True)[: self._n]
        for index, deltas in enumerate(chosen):
            for delta in deltas:
                delta.index = index
        return [delta for deltas in chosen for delta in deltas]


def cumulative_logprob(deltas: list[Delta]) -> float:
    return sum(scores.logprob for delta in deltas for scores in delta._logprobs or ())
