"""Each threshold that decides a verdict or a blame, with its reason. `benchmarks/verdicts.py` measures their effect."""

# Does rounding explain the error? A score is the error in units of the rounding that was measured.

CLEAR = 1.0
"""A score up to this is plainly rounding: the error is no larger than the noise that stood in for it."""

LIMIT = 4.0
"""A score above this is not rounding. The noise is estimated from a few draws, and two sides each round once."""

PEAK = 3.0
"""How far one element of many may stand above the root mean square by chance, as in a normal distribution."""

OVERALL = 1.0
"""Where all regions agree, an output's whole error may be this many times its whole measured noise.

That noise is an average over all elements and errs on the high side, so it needs no margin.
"""

ON_A_BOUNDARY = 0.02
"""The share of quantized values that may be one step off where both sides quantize alike.

Float32 rounding moves about one value in 10,000 across a boundary, and a wrong rounding mode moves half of them.
Values that sit exactly on a boundary, as averages of integers do, lie in between.
"""

REQUANTIZED = 0.25
"""The same between a quantized module and its export, which also round biases and tied weights in different ways.

An average of four integers is an exact tie a quarter of the time, and a wrong rounding mode moves half of all values.
"""

ASSUMED_NOISE = 1e-5
"""Of an output's scale, where there is no graph to measure. The benchmarks' deep models need a tenth of this."""

LAST_BITS = 32 * 2.0**-23
"""An error up to this share of a value's scale may be judged by one second rounding in place of a measurement."""

NEGLIGIBLE = 1e-4
"""An error over spread up to this changes no decision, so float32 outputs that close are not looked into."""

PLAIN_STEPS = 8
"""Rounding steps of float32 within which a region that is unchanged passes unmeasured. A long sum takes that many."""

PLAIN_STRAYS = 0.005
"""The share of such a region's elements that may be off by a quarter of themselves, as cancellation leaves a few."""

CLIPPING_OVER_ROUNDING = 8.0
"""How many times the effect of its grids' rounding a file that is not ONNX, or a few channels, may lose by clipping.

That is what a quantized ONNX graph's allowance comes to: `LIMIT` times a noise of about twice the real error.
"""

# Are quantized weights the reference's, rounded? Distances are root mean squares, in steps of their grid.

WRONG_BLOCK = 1.5
"""A block further off than this is suspect. Rounding gives 0.29, GPTQ under 1, and a shuffled 4-bit block over 3."""

SYSTEMATIC = 0.1
"""So is a factor or an offset that moves all the weights by this much. Rounding and GPTQ have neither."""

CLEARLY_WORSE = 1.5
"""Suspect weights are a fault if they make the error this many times larger. Two correct roundings differ by less."""

# Is the graph proved, and does it run as it is written? What is not is measured, so none of these fails a model.

NEAREST = 0.51
"""How many steps a weight may be from its nearest integer. A quantizer's own arithmetic errs by far under 0.01."""

AT_THE_SHORT_END = 1 / 16
"""The share of the weights that may be a whole step off. A symmetric 4-bit grid has 8 steps one way and 7 the other."""

KERNEL_STEPS = 4e-5
"""Of a grid's range, how far past the halfway point a kernel may round. A long float32 sum errs by a tenth of that."""

KERNEL_FLOAT32 = 1e-4
"""The relative error of a stretch of float32 nodes. Fused ones reach 1e-5 where they approximate an exponential."""

KERNEL_NARROW = 2.0
"""The same in rounding steps of a narrow type. Storing the stretch's input and its result takes half a step."""

KERNEL_OF_LOW_ACCURACY = 0.03
"""The same for a MatMulNBits that asks for its input to be rounded. Blocks of int8 are off by up to 0.01."""

SLIGHT = 0.1
"""A reference's own optimizer may account for this share of an error that is put down to the other side's rounding."""

UNDERUSED = 1 / 8
"""A calibrated range gets a note if the values span less of it than this, which wastes three of its bits."""

# Is a calibrated range wrong for these inputs? That only chooses what is fitted anew; an experiment then decides.

CLIPS_MUCH = 0.001
"""The share of a tensor that a range may clip. Calibration by percentile clips a hundredth of that on purpose."""

TOO_WIDE = 4.0
"""How many times wider than the values a range may be. A few samples fill half of a sound one, or a little less."""

OUTLIER = 20.0
"""How many times the largest value must exceed 99% of the others to be an outlier. A normal one gives 2."""

# Does the signal survive? These are the error's root mean square over the output's spread.

FLOAT_CEILING = 0.05
"""Sound float16 copies of MiniLM and ResNet-50 reach 0.001 and 0.011, and a one-pass variance that fails 0.09."""

QUANTIZED_CEILING = 0.5
"""Sound int8 and int4 models reach 0.15 to 0.31. A ResNet-18 with wrong calibration, top-1 kept 35%, reaches 0.71."""

FEW_ROWS = 8
"""Fewer rows do not show what varies with the input, so the spread is then taken over all of an output's values."""

OTHER_UNITS = 10.0
"""Channels whose spreads are this many times apart are judged apart. The louder would hide any error in the other."""

OUTLYING_ROWS = 0.02
"""The share of the rows that a ceiling must also hold without: those that add most to the spread."""

OUTLYING_SAMPLE = 4.0
"""It must hold without a sample whose rows add this many times as much to the variance as the others' do."""

UNDECIDED = 0.1
"""A probability that stays below this on both sides is far from any decision. Detectors decide from 0.25 on."""

ALIKE = 10.0
"""Samples are too alike to show what varies if inputs redrawn from their values move an output this many times more."""

FLOATS_EXPLAIN = 2.0
"""An error within this many times the measured rounding of the floats is not quantization's, whatever is declared."""

STANDS_OUT = 2.0
"""An input whose error is this many times that of any audited one is audited too. Like inputs differ by less."""

CHANNEL_STANDS_OUT = 8.0
"""The same for one channel, whose error on a single row varies far more by chance."""

WIDE = 0.01
"""Where rounding explains an error this large, a fault can hide in it, so each region is replayed too."""

FEW_ELEMENTS = 8
"""The deviation of fewer elements than this is mostly chance, so their spread is their magnitude."""

CONSTANT = 1e-5
"""Values whose deviation is no more than this share of their mean are one number but for rounding or an epsilon."""

SENTINEL_SIZE = 5e3
"""The least magnitude of a sentinel. Masks are filled with -1e4 or beyond, to which scores are then added."""

SENTINEL_GAP = 100
"""How many times a sentinel exceeds every other value. Data, however heavy its tails, leaves no such gap."""

SENTINEL_LEVELS = 4
"""How many different sentinels a value may hold. Masks that are added up give two or three; data gives many."""

SENTINEL_MATCH = 0.01
"""How closely both sides must agree on a sentinel. An 8-bit grid keeps the end of its range within 0.4%."""

AS_NOISY = 4.0
"""A reference whose own error, against float64, is within this factor of the difference is as noisy as the candidate.

Two equally noisy sides differ by 1.4 times the error of each, and a chaotic one varies by about 3 between draws.
"""

NO_SIGNAL = 1e-6
"""An output whose spread in float64 is this share of its measured noise is zero. Float64 rounds 2e-9 times as much."""

FAR_LESS_ACCURATE = 30.0
"""An operator that errs this many times more than its counterpart gets a note. Sound kernels differ by under 10."""

NOTEWORTHY = 1e-5
"""The error over spread from which such an operator is looked for: a hundred rounding steps of float32."""

RANGE_TAIL = 0.05
"""The share of a tensor that calibration may have missed below zero. If more is cut there, the range is a Relu."""

# Does a float16 or quantized candidate keep its task's answers?

EXPECTED_ACCURACY = 0.97
"""A well calibrated int8 ResNet-18 reaches 0.99. An int4 SmolLM2, which changes a quarter of its tokens, has 0.92."""

NEIGHBOURS = 0.8
"""MiniLM's published int8 file keeps 0.91 of its neighbours, and an embedding that two outliers have coarsened 0.54."""

MATCHED = 0.8
"""Sound int8 detectors keep over 0.9 of their detections. Those that they lose have a score near the threshold."""

WORST_SHARE = 0.5
"""For the worst class, size or column. Below it, the candidate loses more of that than it keeps."""

NDCG = 0.95
"""Of ten documents, a random order gets 0.66, and one that swaps the first two 0.88."""

PEAK_DISTANCE = 1.0
"""In pixels of a heatmap. A peak that moves to its neighbour is a near tie, and on average none may move further."""

HEATMAP_SIZE = 64
"""Pixels, as pose models have them. Coordinates may move by as much of their extent as a peak may of such a map."""

SPECTRAL_DISTANCE = 6.0
"""In dB. Int8 voices reach 1.9 to 3.3. A Piper voice with 4-bit weights has 9.7, and another sentence 10.9."""

# Which values are partners? These are mean relative distances. Replay then decides whether they really agree.

FEW_NODES = 4
"""A piece of up to this many nodes is named whole. A longer list would no longer point at the fault."""
SAME_VALUE = 2e-5
"""Where nothing else speaks for a pair: what rounding gathers over a rewritten stretch of float32."""

SAME_OPERATOR = 0.05
"""Where the same operator makes both from partners, so that a small fault in it does not lose the trail."""

SAME_ON_A_GRID = 0.1
"""Where one is a single operator of a quantized file that is not ONNX, on that file's values. It is off by 0.03."""

SAME_BUT_QUANTIZED = 0.25
"""Where one went through a grid. A layer in 4 bits is off by 0.1, and unrelated values by over 0.5."""

# Is it the cause?

MOST = 0.5
"""An experiment confirms a cause only if it leaves less than this share of the error."""

ACCOUNTS_FOR = 0.8
"""A region accounts for a difference if taking its effect away leaves less than this share: 36% of the square."""

BY_CHANCE = 1e-3
"""The largest chance, estimated over all the preprocessings that were tried, that one came so near by accident."""

GROSS = 0.01
"""Where another batch size may choose other kernels and rounding cannot be measured, a relative error that counts."""

GROSS_SHARE = 0.05
"""The same for integers: the share of them that must differ. Rounding flips only those that are nearly tied."""

ACCEPTED_GROWTH = 2.0
"""How much an output's error may grow under `--accept`. Another machine or another version moves it by less."""

ACCEPTED_SLACK = 0.01
"""The share by which a metric's loss may grow under `--accept`, since its last digits differ between machines."""

# How much noise stands in for rounding?

LONG_SUM = 4.0
"""In rounding steps, which a sum of 256 terms reaches. From here on, the order of the terms matters."""

TERMS_OF_A_LOOP = 1024
"""A loop's body is not perturbed, so the loop counts as a sum of this many terms: 8 rounding steps."""

ABSORBING = -1e7
"""A mask below this swallows the score that is added to it, exactly and on every runtime, so it gets no noise."""

DRAWS = ((4096, 2), (256, 3), (0, 6))
"""From how many elements on how many draws are made. Elements lend each other their noise, so few need more draws."""

DRAWS_TO_CONFIRM = 12
"""Before a quantized region is called a fault. Its weights' error is one number for a whole channel on a flat picture,
and two draws of that are ten times too small once in a hundred channels."""

DRAWS_FOR_FLIPS = 32
"""An exact tie goes one way in half the draws. This many miss none among a million."""
