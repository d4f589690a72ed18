/* Stands in for NVIDIA's libnvidia-ml.so.1: a busy GPU, an idle one, and one that cannot say how busy it is. */
#include <stdio.h>
enum { SUCCESS = 0, NOT_SUPPORTED = 3 };
typedef struct { unsigned int gpu, memory; } Utilization;
typedef struct { unsigned long long total, free, used; } Memory;
static int devices[] = {0, 1, 2};

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned int flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned int *count) { *count = 3; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned int index, int **device) { *device = devices + index; return SUCCESS; }
int nvmlDeviceGetUUID(int *device, char *uuid, unsigned int size) { snprintf(uuid, size, "GPU-%dabc", *device); return SUCCESS; }
int nvmlDeviceGetPowerUsage(int *device, unsigned int *milliwatts) { *milliwatts = 250500; return *device ? NOT_SUPPORTED : SUCCESS; }

int nvmlDeviceGetUtilizationRates(int *device, Utilization *rates) {
    if (*device == 2) return NOT_SUPPORTED;
    *rates = (Utilization){*device ? 0 : 87, 33};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(int *device, Memory *memory) {
    unsigned long long used = (10ULL + *device) << 30;
    *memory = (Memory){80ULL << 30, (80ULL << 30) - used, used};
    return SUCCESS;
}
