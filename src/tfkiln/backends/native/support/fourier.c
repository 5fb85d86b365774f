#include "fourier.h"

#include "double_math.h"
#include "nests.h"

#define REAL float
#define VREAL vfloat
#define NAMED(name) name##_float32
#define IS_USED KILN_USES(kiln_fourier_float32)
#include "fourier_passes.h"

#define REAL double
#define VREAL vdouble
#define NAMED(name) name##_float64
#define IS_USED KILN_USES(kiln_fourier_float64)
#include "fourier_passes.h"
