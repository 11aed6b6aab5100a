// A code object for the checks of the stand-in's loader.
extern "C" __attribute__((global)) void ncclKernel_AddBias() {}
