// As much of NVML as vLLM asks while it makes its configuration, answering as one H100.
#include <stdio.h>

typedef struct {
  unsigned long long total, free, used;
} Memory;

static int the_device;

int nvmlInitWithFlags(unsigned flags) { return 0; }

int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = &the_device;
  return index == 0 ? 0 : 2;
}

int nvmlDeviceGetName(void* device, char* name, unsigned size) {
  snprintf(name, size, "NVIDIA H100 80GB HBM3");
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(void* device, int* major, int* minor) {
  *major = 9;
  *minor = 0;
  return 0;
}

int nvmlDeviceGetMemoryInfo(void* device, Memory* memory) {
  *memory = (Memory){81559ULL << 20, 81559ULL << 20, 0};
  return 0;
}
