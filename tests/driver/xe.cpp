// A stand-in for Linux's xe driver. Preloaded into a process, it lets Intel's real user-space
// driver find cards that are not there, and hides any that are. No kernel executes: a batch is
// walked only for the stores that signal its completion.
//
// STAND_IN_CARDS has seven numbers for each card, in the order of the fields of Hardware.
#include <dirent.h>
#include <dlfcn.h>
#include <drm/xe_drm.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string_view>
#include <utility>
#include <vector>

using u32 = uint32_t;
using u64 = uint64_t;

// What has reached the cards, which tests read through ctypes.
extern "C" {
u64 stand_in_kernels, stand_in_exports, stand_in_card_bytes;
}

namespace {

constexpr u64 kSparseBytes = 1ull << 38;
constexpr int kFirstBus = 3;
constexpr u32 kCardRegion = 2;  // as a mask of memory regions
constexpr u32 kMostCommands = 1 << 22;

struct Hardware {
  u32 device_id, revision;
  u32 ip_major, ip_minor;  // zero for chips that are known by their id alone
  u32 cores, engines_per_core;
  u32 memory_gib;  // zero for an integrated GPU
};

class Card {
 public:
  explicit Card(const Hardware& hardware) : is_(hardware), file_(memfd_create("card", 0)) {
    struct stat status;
    if (ftruncate(file_, kSparseBytes) || fstat(file_, &status)) abort();
    inode_ = status.st_ino;
    memory_ = static_cast<char*>(
        mmap(nullptr, kSparseBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_, 0));
  }

  // The driver closes some of what it opens, and maps its buffers from the rest.
  int open() const { return dup(file_); }
  bool owns(int file) const {
    struct stat status;
    return !fstat(file, &status) && status.st_ino == inode_;
  }

  int control(u32 request, void* data) {
    switch (request) {
      case DRM_IOCTL_VERSION: {
        auto* version = static_cast<drm_version*>(data);
        if (version->name) strcpy(version->name, "xe");
        version->name_len = 2;
        return 0;
      }
      case DRM_IOCTL_XE_DEVICE_QUERY: return answer(static_cast<drm_xe_device_query*>(data));
      case DRM_IOCTL_XE_GEM_CREATE: {
        auto* buffer = static_cast<drm_xe_gem_create*>(data);
        buffer->handle = new_buffer(buffer->size);
        if (buffer->placement == kCardRegion) {
          stand_in_card_bytes += on_card_[buffer->handle] = buffer->size;
        }
        return 0;
      }
      case DRM_IOCTL_GEM_CLOSE:
        stand_in_card_bytes -=
            std::exchange(on_card_[static_cast<drm_gem_close*>(data)->handle], 0);
        return 0;
      case DRM_IOCTL_PRIME_HANDLE_TO_FD: {  // the file tells a buffer's size, and shares nothing
        auto* shared = static_cast<drm_prime_handle*>(data);
        ++stand_in_exports;
        shared->fd = memfd_create("buffer", 0);
        return ftruncate(shared->fd, offsets_[shared->handle + 1] - offsets_[shared->handle]);
      }
      case DRM_IOCTL_PRIME_FD_TO_HANDLE: {
        auto* shared = static_cast<drm_prime_handle*>(data);
        shared->handle = new_buffer(lseek(shared->fd, 0, SEEK_END));
        return 0;
      }
      case DRM_IOCTL_XE_GEM_MMAP_OFFSET: {
        auto* buffer = static_cast<drm_xe_gem_mmap_offset*>(data);
        buffer->offset = offsets_[buffer->handle];
        return 0;
      }
      case DRM_IOCTL_XE_VM_CREATE:
        static_cast<drm_xe_vm_create*>(data)->vm_id = ++last_id_;
        return 0;
      case DRM_IOCTL_XE_EXEC_QUEUE_CREATE:
        static_cast<drm_xe_exec_queue_create*>(data)->exec_queue_id = ++last_id_;
        return 0;
      case DRM_IOCTL_XE_EXEC_QUEUE_GET_PROPERTY:
        static_cast<drm_xe_exec_queue_get_property*>(data)->value = 0;
        return 0;
      case DRM_IOCTL_XE_VM_BIND: bind(static_cast<drm_xe_vm_bind*>(data)); return 0;
      case DRM_IOCTL_XE_EXEC: execute(static_cast<drm_xe_exec*>(data)); return 0;
      case DRM_IOCTL_XE_WAIT_USER_FENCE:
      case DRM_IOCTL_XE_VM_DESTROY:
      case DRM_IOCTL_XE_EXEC_QUEUE_DESTROY: return 0;
    }
    errno = EINVAL;
    return -1;
  }

  void store(u64 address, u64 value, int bytes = 8) {
    if (char* to = host_address(address)) memcpy(to, &value, bytes);
  }

 private:
  struct Mapping {
    u64 bytes;
    char* host;
  };

  u32 new_buffer(u64 bytes) {
    offsets_.push_back(offsets_.back() + ((bytes + 0xffff) & ~0xffffull));
    return offsets_.size() - 2;
  }

  bool is_xe2() const { return is_.ip_major >= 20; }

  int answer(drm_xe_device_query* query) const {
    alignas(8) char reply[1024] = {};
    size_t bytes = 0;
    const auto append = [&](auto... words) {
      for (u32 word : {u32(words)...}) memcpy(reply + (bytes += 4) - 4, &word, 4);
    };
    const bool discrete = is_.memory_gib;
    switch (query->query) {
      case DRM_XE_DEVICE_QUERY_CONFIG:  // the id, has VRAM, alignment, address bits, priority
        append(5, 0, is_.device_id | is_.revision << 16, 0, discrete, 0);
        append(discrete ? 65536 : 4096, 0, 48, 0, 1, 0);
        break;
      case DRM_XE_DEVICE_QUERY_GT_LIST: {
        auto* list = reinterpret_cast<drm_xe_query_gt_list*>(reply);
        auto& gt = list->gt_list[list->num_gt++];
        gt.reference_clock = 19200000;
        gt.near_mem_regions = discrete ? 2 : 1, gt.far_mem_regions = discrete;
        gt.ip_ver_major = is_.ip_major, gt.ip_ver_minor = is_.ip_minor;
        gt.ip_ver_rev = is_.ip_major ? is_.revision : 0;
        bytes = sizeof *list + sizeof gt;
        break;
      }
      case DRM_XE_DEVICE_QUERY_ENGINES: {
        auto* list = reinterpret_cast<drm_xe_query_engines*>(reply);
        for (int kind :
             {DRM_XE_ENGINE_CLASS_RENDER, DRM_XE_ENGINE_CLASS_COPY, DRM_XE_ENGINE_CLASS_COMPUTE}) {
          list->engines[list->num_engines++].instance.engine_class = kind;
        }
        bytes = sizeof *list + list->num_engines * sizeof list->engines[0];
        break;
      }
      case DRM_XE_DEVICE_QUERY_MEM_REGIONS: {
        auto* list = reinterpret_cast<drm_xe_query_mem_regions*>(reply);
        auto &host = list->mem_regions[0], &vram = list->mem_regions[1];
        list->num_mem_regions = 1 + discrete;
        host.min_page_size = 4096, host.total_size = 24ull << 30;
        vram.mem_class = vram.instance = 1, vram.min_page_size = 65536;
        vram.cpu_visible_size = vram.total_size = u64(is_.memory_gib) << 30;
        bytes = sizeof *list + list->num_mem_regions * sizeof vram;
        break;
      }
      case DRM_XE_DEVICE_QUERY_GT_TOPOLOGY: {
        const auto mask = [&](u32 type, u32 bits) { append(type << 16, 8, (1ull << bits) - 1, 0); };
        mask(DRM_XE_TOPO_DSS_GEOMETRY, is_.cores);
        mask(DRM_XE_TOPO_DSS_COMPUTE, is_.cores);
        mask(DRM_XE_TOPO_L3_BANK, 16);
        mask(is_xe2() ? DRM_XE_TOPO_SIMD16_EU_PER_DSS : DRM_XE_TOPO_EU_PER_DSS,
             is_.engines_per_core);
        break;
      }
      case DRM_XE_DEVICE_QUERY_HWCONFIG: {  // the keys are those of Intel's intel_hwconfig_types.h
        const auto entry = [&](u32 key, u32 value) { append(key, 1, value); };
        entry(1, 8), entry(2, 32), entry(3, is_.engines_per_core);  // slices, cores, engines
        entry(15, 8), entry(6, 16);                                 // threads, L3 banks
        entry(64, 2048), entry(65, 128), entry(73, 128);            // KiB of L3 and local memory
        break;
      }
      case DRM_XE_DEVICE_QUERY_ENGINE_CYCLES:
        reinterpret_cast<drm_xe_query_engine_cycles*>(reply)->width = 36;
        bytes = sizeof(drm_xe_query_engine_cycles);
        break;
      default: errno = EINVAL; return -1;
    }
    if (query->size && query->data) memcpy(reinterpret_cast<void*>(query->data), reply, bytes);
    query->size = bytes;
    return 0;
  }

  void bind(const drm_xe_vm_bind* request) {
    const auto* several = reinterpret_cast<const drm_xe_vm_bind_op*>(request->vector_of_binds);
    const auto* op = request->num_binds > 1 ? several : &request->bind;
    for (u32 i = 0; i < request->num_binds; ++i, ++op) {
      if (op->op == DRM_XE_VM_BIND_OP_MAP && op->obj) {
        mappings_[op->addr] = {op->range, memory_ + offsets_[op->obj] + op->obj_offset};
      } else if (op->op == DRM_XE_VM_BIND_OP_MAP_USERPTR) {
        mappings_[op->addr] = {op->range, reinterpret_cast<char*>(op->userptr)};
      } else if (op->op == DRM_XE_VM_BIND_OP_UNMAP) {
        mappings_.erase(op->addr);
      }
    }
    const auto* fences = reinterpret_cast<const drm_xe_sync*>(request->syncs);
    for (u32 i = 0; i < request->num_syncs; ++i) {
      *reinterpret_cast<u64*>(fences[i].addr) = fences[i].timeline_value;
    }
  }

  void execute(const drm_xe_exec* request) {
    walk_batch(request->address);
    const auto* fences = reinterpret_cast<const drm_xe_sync*>(request->syncs);
    for (u32 i = 0; i < request->num_syncs; ++i) store(fences[i].addr, fences[i].timeline_value);
  }

  char* host_address(u64 address) const {
    address &= (1ull << 48) - 1;
    auto after = mappings_.upper_bound(address);
    if (after == mappings_.begin()) return nullptr;
    const auto& [start, mapping] = *--after;
    return address - start < mapping.bytes ? mapping.host + (address - start) : nullptr;
  }

  // The commands' names are those of Intel's programmer's reference manuals.
  void walk_batch(u64 address) {
    enum { kBatchEnd = 0x0a, kStoreData = 0x20, kFlush = 0x26, kBatchStart = 0x31 };
    enum { kPipelineSelect = 0x6904, kComputeWalker = 0x7208, kPipeControl = 0x7a00 };
    std::vector<u64> callers;
    u32 commands = 0;
    while (const u32* word = reinterpret_cast<u32*>(host_address(address))) {
      if (++commands > kMostCommands) {
        fprintf(stderr, "The stand-in card finds no end to a batch.\n");
        abort();
      }
      const auto wide = [&](int at) { return word[at] | u64(word[at + 1]) << 32; };
      const u32 head = word[0];
      u32 length = (head & 0xff) + 2;
      if (head >> 29 == 0) {  // the MI commands
        const u32 op = head >> 23 & 63;
        length = op < 0x10 ? 1 : (head & (op == kStoreData ? 0x3ff : op == kFlush ? 63 : 255)) + 2;
        if (op == kBatchEnd) {
          if (callers.empty()) return;
          address = callers.back();
          callers.pop_back();
          continue;
        }
        if (op == kBatchStart && !(head >> 15 & 1)) {  // a predicated jump is not taken
          if (head >> 22 & 1) callers.push_back(address + 4 * length);
          address = wide(1) & ~3ull;
          continue;
        }
        if (op == kStoreData && length > 4) store(wide(1) & ~3ull, wide(3));
        if (op == kStoreData && length <= 4) store(wide(1) & ~3ull, word[3], 4);
        if (op == kFlush && (head >> 14 & 3)) store(wide(1) & ~7ull, wide(3));
      } else if (head >> 16 == kPipelineSelect) {
        length = 1;
      } else if (head >> 16 == kPipeControl) {
        if (word[1] >> 14 & 3) store(wide(2) & ~3ull, wide(4));
      } else if (head >> 16 == kComputeWalker) {
        ++stand_in_kernels;
        // Its post-sync operation writes a value, or four time stamps.
        const int at = is_xe2() ? 27 : 26;
        if ((word[at] & 3) == 1) store(wide(at + 1), wide(at + 3));
        for (int i = 0; i < 4 && (word[at] & 3) == 3; ++i) store(wide(at + 1) + 8 * i, 0x200000002);
      }
      address += 4 * length;
    }
  }

  Hardware is_;
  int file_;
  ino_t inode_;
  char* memory_;
  std::vector<u64> offsets_{0, 1 << 21};  // in the file, by handle; the last is the next buffer's
  std::map<u64, Mapping> mappings_;       // by their address on the card
  std::map<u32, u64> on_card_;  // the bytes of the buffers in the card's memory, by handle
  u32 last_id_ = 0;
};

// Never destroyed: the driver still calls in while the process exits.
std::vector<Card>& cards() {
  static auto* all = [] {
    auto* made = new std::vector<Card>;
    std::istringstream numbers(getenv("STAND_IN_CARDS") ?: "");
    for (Hardware one; numbers >> one.device_id >> one.revision >> one.ip_major >> one.ip_minor >>
                       one.cores >> one.engines_per_core >> one.memory_gib;) {
      made->emplace_back(one);
    }
    return made;
  }();
  return *all;
}

bool is_of_a_card(std::string_view path) { return path.rfind("/dev/dri", 0) == 0; }

int open_path(const char* path, int flags, int mode) {
  if (!is_of_a_card(path)) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
  size_t bus;
  if (sscanf(path, "/dev/dri/by-path/pci-0000:%zx", &bus) == 1 &&
      bus - kFirstBus < cards().size()) {
    return cards()[bus - kFirstBus].open();
  }
  errno = ENOENT;
  return -1;
}

}  // namespace

extern "C" {

// Does what a kernel's store to that address would: nothing, unless the driver has bound it.
void stand_in_store(int card, u64 address, u64 value) { cards()[card].store(address, value); }

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return open_path(path, flags, mode);
}
int open64(const char*, int, ...) __attribute__((alias("open")));
int __open_2(const char* path, int flags) { return open_path(path, flags, 0); }
int __open64_2(const char* path, int flags) { return open_path(path, flags, 0); }

DIR* opendir(const char* path) {
  static auto* real = reinterpret_cast<DIR* (*)(const char*)>(dlsym(RTLD_NEXT, "opendir"));
  if (!is_of_a_card(path)) return real(path);
  return real((std::string(getenv("STAND_IN_DIRECTORY")) + "/by-path").c_str());
}

int ioctl(int file, unsigned long request, void* data) {
  static std::mutex lock;
  if (_IOC_TYPE(request) == DRM_IOCTL_BASE) {
    const std::lock_guard<std::mutex> held(lock);
    for (Card& card : cards()) {
      if (card.owns(file)) return card.control(request, data);
    }
  }
  return syscall(SYS_ioctl, file, request, data);
}
}
