// A stand-in for libze_loader.so.1. MADE_UP_LEVEL_ZERO is "crash", "hang", or the GPUs' PCI ids,
// where an integrated one has 0x10000 added.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kUninitialized = 0x78000001, kInvalidArgument = 0x78000004 };
static uint32_t ids[8], id_count;

struct properties {  // the start of ze_device_properties_t, which has 368 bytes
  uint32_t stype;
  void* next;
  uint32_t type, vendor, device, flags;
};

int zeInit(uint32_t flags) {
  char* text = getenv("MADE_UP_LEVEL_ZERO");
  if (!strcmp(text, "crash")) raise(SIGSEGV);
  while (!strcmp(text, "hang")) pause();
  while (*text) ids[id_count++] = strtoul(text, &text, 16);
  if (getenv("ZE_AFFINITY_MASK")) id_count = 0;
  if (!id_count) fputs("the driver's own warning\n", stderr);
  return id_count ? 0 : kUninitialized;
}

int zeDriverGet(uint32_t* count, void** drivers) {
  *count = 1;
  if (drivers) drivers[0] = ids;
  return 0;
}

int zeDeviceGet(void* driver, uint32_t* count, void** devices) {
  if (driver != ids) return kInvalidArgument;
  *count = id_count;
  for (uint32_t i = 0; devices && i < id_count; ++i) devices[i] = &ids[i];
  return 0;
}

int zeDeviceGetProperties(const uint32_t* id, struct properties* out) {
  if (out->stype != 3) return kInvalidArgument;
  memset(out, 0, 368);
  *out = (struct properties){3, NULL, 1, 0x8086, *id & 0xffff, *id >> 16};
  return 0;
}
