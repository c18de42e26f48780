#include "os/interpose.hpp"

#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <cstring>
#include <set>

namespace dm {

#ifdef __aarch64__
constexpr u32 CALL_SLOT = R_AARCH64_JUMP_SLOT, ADDRESS_SLOT = R_AARCH64_GLOB_DAT;
#else
constexpr u32 CALL_SLOT = R_X86_64_JUMP_SLOT, ADDRESS_SLOT = R_X86_64_GLOB_DAT;
#endif

bool overwrite_pointer(u64 slot, void* value) {
  int file = open("/proc/self/mem", O_WRONLY | O_CLOEXEC);
  if (file < 0) return false;
  bool is_written = pwrite(file, &value, sizeof value, slot) == sizeof value;
  close(file);
  return is_written;
}

namespace {

class Library {
 public:
  explicit Library(const dl_phdr_info& info) : info_(info) {
    for (int i = 0; i < info.dlpi_phnum; ++i)
      if (info.dlpi_phdr[i].p_type == PT_DYNAMIC)
        dynamic_ =
            static_cast<const ElfW(Dyn)*>(pointer(info.dlpi_addr + info.dlpi_phdr[i].p_vaddr));
  }

  bool holds(const void* address) const {
    for (int i = 0; i < info_.dlpi_phnum; ++i) {
      const ElfW(Phdr) & part = info_.dlpi_phdr[i];
      u64 offset = address_of(address) - info_.dlpi_addr - part.p_vaddr;
      if (part.p_type == PT_LOAD && offset < part.p_memsz) return true;
    }
    return false;
  }

  void redirect(const std::vector<Redirection>& wanted) const {
    if (!table(DT_SYMTAB) || !table(DT_STRTAB)) return;
    Slots slots;
    find(wanted, DT_JMPREL, 0, value(DT_PLTRELSZ), slots);
    find(wanted, DT_RELA, value(DT_RELACOUNT), value(DT_RELASZ),
         slots);  // those first have no name
    for (auto [slot, each] : slots)
      if (each->original && *static_cast<void**>(pointer(slot)) != each->original) return;
    for (auto [slot, each] : slots) overwrite_pointer(slot, each->replacement);
  }

 private:
  using Slots = std::vector<std::pair<u64, const Redirection*>>;

  u64 value(int tag) const {
    for (const ElfW(Dyn)* each = dynamic_; each && each->d_tag != DT_NULL; ++each)
      if (each->d_tag == tag) return each->d_un.d_val;
    return 0;
  }

  // The loader has made most of these addresses absolute, but not those in a read-only section.
  const void* table(int tag) const {
    u64 found = value(tag);
    return found ? pointer(found < info_.dlpi_addr ? found + info_.dlpi_addr : found) : nullptr;
  }

  void find(const std::vector<Redirection>& wanted, int tag, u64 first, u64 nbytes,
            Slots& slots) const {
    auto* relocations = static_cast<const ElfW(Rela)*>(table(tag));
    auto* symbols = static_cast<const ElfW(Sym)*>(table(DT_SYMTAB));
    auto* names = static_cast<const char*>(table(DT_STRTAB));
    for (u64 i = first; relocations && i < nbytes / sizeof *relocations; ++i) {
      u32 type = ELF64_R_TYPE(relocations[i].r_info);
      if (type != CALL_SLOT && type != ADDRESS_SLOT) continue;
      const char* name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
      for (const Redirection& each : wanted)
        if (*name == *each.symbol && !std::strcmp(name, each.symbol))
          slots.emplace_back(info_.dlpi_addr + relocations[i].r_offset, &each);
    }
  }

  const dl_phdr_info& info_;
  const ElfW(Dyn) * dynamic_ = nullptr;
};

}  // namespace

void redirect_in_new_libraries(
    const std::function<const std::vector<Redirection>*(const Holds&)>& wanted) {
  // The loader's lock, which it holds around the calls of `visit`, guards this.
  static auto& known = *new std::set<std::pair<u64, std::string>>;
  auto visit = [](dl_phdr_info* info, std::size_t, void* argument) {
    try {
      if (!known.emplace(info->dlpi_addr, info->dlpi_name).second) return 0;
      Library library(*info);
      auto& choose = *static_cast<std::remove_reference_t<decltype(wanted)>*>(argument);
      if (auto* list = choose([&](const void* address) { return library.holds(address); }))
        library.redirect(*list);
      return 0;
    } catch (const std::bad_alloc&) {
      return 1;
    }
  };
  dl_iterate_phdr(visit, const_cast<void*>(static_cast<const void*>(&wanted)));
}

}  // namespace dm
