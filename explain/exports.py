"""The public names of `gradsight.explain`."""

from gradsight.explain.accelerate.accelerated import Accelerated
from gradsight.explain.accelerate.optimise import accelerate
from gradsight.explain.accelerate.plans import Plan, Precision
from gradsight.explain.autodiff.checkers import (
    GradientMismatchError,
    NNGradChecker,
    OperationGradChecker,
    ScalarGradChecker,
    check_gradient,
    check_jacobian,
)
from gradsight.explain.autodiff.class_gradients import compute_gradients
from gradsight.explain.autodiff.grad_operation import GradOperation, grad_all_with_sens
from gradsight.explain.autodiff.products import Jvp, Vjp, batched_hessian, batched_jacobian
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import AT_INPUT, Probe, Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    Benchmark,
    ExplainedBatch,
    LabelledBenchmark,
    OutputBenchmark,
    Score,
    each_image,
)
from gradsight.explain.benchmarks.class_sensitivity import ClassSensitivity
from gradsight.explain.benchmarks.faithfulness import Faithfulness
from gradsight.explain.benchmarks.focus import Focus
from gradsight.explain.benchmarks.infidelity import Infidelity
from gradsight.explain.benchmarks.localization import Localization
from gradsight.explain.benchmarks.randomisation import Randomisation
from gradsight.explain.benchmarks.robustness import Robustness
from gradsight.explain.benchmarks.sparseness import Sparseness
from gradsight.explain.errors import ExplanationWarning, NotApplicableError, SettingError
from gradsight.explain.methods.auto import Auto
from gradsight.explain.methods.base import METHODS, Explainer, Explanation, Remarks, Sign
from gradsight.explain.methods.cam import (
    GradCAM,
    GradCAMPlusPlus,
    GuidedGradCAM,
    HiResCAM,
    LayerCAM,
)
from gradsight.explain.methods.custom import CustomExplainer
from gradsight.explain.methods.deeplift import DeepLift
from gradsight.explain.methods.gradient import Gradient, InputXGradient
from gradsight.explain.methods.gradient_shap import GradientShap
from gradsight.explain.methods.integrated_gradients import IntegratedGradients
from gradsight.explain.methods.kernel_shap import KernelShap
from gradsight.explain.methods.libragrad import LibraGrad
from gradsight.explain.methods.lime import Lime
from gradsight.explain.methods.occlusion import Occlusion
from gradsight.explain.methods.relu_rules import Deconvolution, GuidedBackprop
from gradsight.explain.methods.rise import RISE
from gradsight.explain.methods.scorecam import ScoreCAM
from gradsight.explain.methods.smoothgrad import SmoothGrad, VarGrad
from gradsight.explain.methods.xrai import XRAI
from gradsight.explain.settings import setting
from gradsight.explain.targets import Target

__all__ = [
    "AT_INPUT",
    "BENCHMARKS",
    "METHODS",
    "RISE",
    "XRAI",
    "Accelerated",
    "Auto",
    "Batch",
    "Benchmark",
    "ClassSensitivity",
    "CustomExplainer",
    "Deconvolution",
    "DeepLift",
    "ExplainedBatch",
    "Explainer",
    "Explanation",
    "ExplanationWarning",
    "Faithfulness",
    "Focus",
    "GradCAM",
    "GradCAMPlusPlus",
    "GradOperation",
    "Gradient",
    "GradientMismatchError",
    "GradientShap",
    "GuidedBackprop",
    "GuidedGradCAM",
    "HiResCAM",
    "Infidelity",
    "InputXGradient",
    "IntegratedGradients",
    "Jvp",
    "KernelShap",
    "LabelledBenchmark",
    "LayerCAM",
    "LibraGrad",
    "Lime",
    "Localization",
    "NNGradChecker",
    "NotApplicableError",
    "Occlusion",
    "OperationGradChecker",
    "OutputBenchmark",
    "Plan",
    "Precision",
    "Probe",
    "Randomisation",
    "Recording",
    "Remarks",
    "Robustness",
    "Runner",
    "ScalarGradChecker",
    "Score",
    "ScoreCAM",
    "SettingError",
    "Sign",
    "SmoothGrad",
    "Sparseness",
    "Target",
    "VarGrad",
    "Vjp",
    "accelerate",
    "batched_hessian",
    "batched_jacobian",
    "check_gradient",
    "check_jacobian",
    "compute_gradients",
    "each_image",
    "grad_all_with_sens",
    "setting",
]
