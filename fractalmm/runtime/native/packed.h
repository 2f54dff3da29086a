/* An `Operator` as a function in tvm-ffi's convention, which Relax's virtual machine calls. */
#include <tvm/ffi/c_api.h>

#include "two_phases.h"

const char *fmm_features(void);
/* `arguments` are the tensors that the operator has, in its table's order. */
int fmm_packed(Operator *op, const TVMFFIAny *arguments, int32_t count);
