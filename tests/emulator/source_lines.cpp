// Turns code addresses into lines of source, with binutils' addr2line.
#include <dlfcn.h>

#include <cstdio>
#include <sstream>

#include "emulator.h"

std::string emulator::source_lines(const std::vector<const void*>& return_addresses) {
  Dl_info library;
  dladdr(reinterpret_cast<const void*>(source_lines), &library);
  std::ostringstream command;
  command << "addr2line --inlines --exe='" << library.dli_fname << "'" << std::hex;
  for (const void* address : return_addresses) {
    command << ' ' << uintptr_t(address) - uintptr_t(library.dli_fbase) - 1;
  }
  command << " </dev/null | grep -oE '(csrc/.*|[a-z]+[.]cu):[0-9]+'";
  std::string lines;
  if (FILE* const output = popen(command.str().c_str(), "r")) {
    for (char line[256]; std::fgets(line, sizeof line, output);) lines += "  " + std::string(line);
    pclose(output);
  }
  return lines;
}
