/* Stands for the RCCL or NCCL that a wheel bundles. */

int ncclGetVersion(int* version) {
    *version = 1;
    return 0;
}

int ncclGetUniqueId(void* id) {
    (void)id;
    return 0;
}
