"""What the rest of the package assumes about particular operators. An operator in no table is taken to round."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHAPE_READERS = names("Shape Size")

COUNTING = names("Range arange")
"""ONNX's and PyTorch's. Positions come from a shape, but are as telling as data, and are computed with like data."""

REARRANGING = names("""
    CenterCropPad Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape
    ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where
""")

RESHAPING = names("Flatten Identity Reshape Squeeze Transpose Unsqueeze")
"""The rearranging operators that keep every element."""

CHOICES = names("""
    ArgMax ArgMin Binarizer Cast Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual LinearClassifier
    MaxPool NonMaxSuppression NonZero Round SVMClassifier Sign ThresholdedRelu TopK TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor Unique
""")
"""Operators with an output that jumps when a float input moves by a hair."""

JUMPING_FLOATS = names("""
    Binarizer Ceil Floor Hardmax Round Sign ThresholdedRelu TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
""")
"""The choices whose float outputs jump too, and not only their integer and boolean ones."""

TREES = names("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor")
"""Choices that also round: they add up the leaves that they chose."""

EXACT = REARRANGING | SHAPE_READERS | (CHOICES - TREES - names("Cast LinearClassifier SVMClassifier")) | names("""
    Abs Clip Dropout GlobalMaxPool Max Min Neg ReduceMax ReduceMin Relu
""")  # fmt: skip
"""Operators that copy or select floats, and so never round."""

ARITHMETIC = names("Add Cast CastLike DequantizeLinear Div Mul PRelu LeakyRelu QuantizeLinear Scaler Sqrt Sub")
"""Elementwise operators that every runtime rounds about once."""

CLASSIFIERS = names("LinearClassifier SVMClassifier TreeEnsembleClassifier")
"""They give a class of two the probability 1 - p, which rounds as 1 does."""

BOUNDED_ERROR = CLASSIFIERS | names("""
    BlackmanWindow HammingWindow HannWindow
    Acos BiasGelu Celu Cos Elu Erf FastGelu GRU Gelu HardSigmoid HardSwish LSTM LogSoftmax Mish QuickGelu RNN Selu
    ReduceLogSumExp Sigmoid Sin SoftmaxCrossEntropyLoss Softplus Swish Tanh
""")
"""Operators that runtimes approximate to an absolute error, which is large beside a result near zero."""

SHIFTED_EXPONENTIALS = names("Mish Softplus")
"""The approximated operators that may be computed as x + log(1 + exp(-x)), which rounds as x does, however small."""

_SUMMING = CLASSIFIERS | names("GRU LSTM RNN LogSoftmax ReduceLogSumExp SoftmaxCrossEntropyLoss")

APPROXIMATED = (BOUNDED_ERROR - _SUMMING) | names("""
    Acosh Asin Asinh Atan Atanh Cosh Exp Log Mean Mod Pow Reciprocal Sinh Softsign Sum Tan
""")
"""Elementwise operators that are good to a few rounding steps."""

QUANTIZERS = names("""
    DynamicQuantizeLSTM DynamicQuantizeLinear DynamicQuantizeMatMul QuantizeLinear
""")
"""Operators that round their first input to a grid of integers."""

CODED = {"MatMulBnb4": "MatMul", "MatMulNBits": "MatMul", "QMoE": "MoE"}
"""Operators that take floats and store their weights as codes, each with its float twin. `coded.py` decodes them."""

QUANTIZED = QUANTIZERS | frozenset(CODED) | names("""
    ConvInteger DequantizeLinear GatherBlockQuantized MatMulInteger MatMulIntegerToFloat QAttention QGemm
    QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul
    QLinearMul QLinearSigmoid QLinearSoftmax
""")  # fmt: skip

ON_INTEGERS = (REARRANGING - names("Concat Pad Where")) | names("MaxPool Resize")
"""Operators that quantizers let work on a grid's integers, and that do the same to the floats."""

RANDOM = names("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

CONTROL_FLOW = names("If Loop Scan")

ATTENTION = names("Attention GroupQueryAttention MultiHeadAttention")
