/* A libcuda.so.1 with the signatures of cuda.h. Card 0 is a Hopper, and card 1 a Turing. */
#include <stddef.h>
#include <string.h>

static long held;
int take(int mebibytes) { return held += mebibytes; }

int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int *card, int index) { *card = index; return index > 1; }
int cuDeviceGetAttribute(int *value, int attribute, int card) {
  *value = card ? 7 : 9;
  return attribute != 75;
}
int cuMemGetInfo_v2(size_t *free, size_t *total) {
  *total = (size_t)80 << 30;
  *free = *total - (held << 20);
  return 0;
}
int cuMemcpyDtoH_v2(void *target, unsigned long long source, size_t size) {
  memcpy(target, (void *)source, size);
  return 0;
}
