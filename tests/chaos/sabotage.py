"""Processes that break a guarantee on purpose, to show that the run notices."""

import os

import roles


class TearingTrainer(roles.Trainer):
    """Publishes weights of two versions as one."""

    def step(self, version):
        super().step(version)
        self.weights.write(0, 0, version + 1)


class LateReader(roles.Reader):
    def pull(self, timeout, wanted):
        pulled = super().pull(timeout, wanted)
        self.destinations[-1].weights.tensors[2][5, 7] ^= 1
        return pulled


class CrashingReader(roles.Reader):
    def pull(self, timeout, wanted):
        os.abort()

    stage = pull


class HastyReader(roles.Reader):
    """Writes the live weights when it should only stage."""

    def __init__(self, **options):
        super().__init__(**options)
        for destination in self.destinations:
            destination.subscription.stage = destination.subscription.pull

    pull = roles.Reader.stage


class ForgetfulClerk(roles.Clerk):
    def delete(self, timeout, key):
        return True


SABOTAGES = {
    "data": {f"trainer{rank}": TearingTrainer for rank in range(roles.TRAINERS)}
    | {"reader2": HastyReader},
    "afterwards": {"reader0": LateReader, "clerk": ForgetfulClerk},
    "crash": {"reader2": CrashingReader},
}
