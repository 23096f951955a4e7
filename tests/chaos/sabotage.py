"""Processes that break a guarantee on purpose, to show that the run notices."""

import os

import roles


class TearingTrainer(roles.Trainer):
    """Changes weights that are on offer."""

    def update(self, version):
        super().update(version)
        self.weights.write(0, 0, version + 1)


class LateReader(roles.Reader):
    def pull(self, timeout, wanted):
        pulled = super().pull(timeout, wanted)
        self.destinations[-1].weights.tensors[2][5, 7] ^= 1
        return pulled


class CrashingReader(roles.Reader):
    def pull(self, timeout, wanted):
        os.abort()


class ForgetfulClerk(roles.Clerk):
    def delete(self, timeout, key):
        return True


SABOTAGES = {
    "data": {"trainer0": TearingTrainer, "trainer2": TearingTrainer},
    "afterwards": {"reader0": LateReader, "clerk": ForgetfulClerk},
    "crash": {"reader2": CrashingReader},
}
