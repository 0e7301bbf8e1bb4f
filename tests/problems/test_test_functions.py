from botorch.utils import testing

from botorch_mocu.problems import GinzburgLandau, Kuramoto, KuramotoDesign, ShapeMemoryAlloy


class TestSyntheticFunctionContract(
    testing.BotorchTestCase,
    testing.BaseTestProblemTestCaseMixIn,
    testing.SyntheticTestFunctionTestCaseMixin,
):
    @property
    def functions(self):
        return [
            Kuramoto(),
            Kuramoto(KuramotoDesign.random(3), noise_std=0.1, negate=True),
            ShapeMemoryAlloy(),
            ShapeMemoryAlloy(noise_std=0.1, negate=True),
        ]


class TestGinzburgLandauContract(testing.BotorchTestCase, testing.BaseTestProblemTestCaseMixIn):
    @property
    def functions(self):
        return [GinzburgLandau(size=4, duration=3.0, noise_std=0.1)]
