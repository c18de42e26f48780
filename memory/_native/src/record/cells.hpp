// In a notebook, a frame's file is a temporary one. Its cell's name and text stand in for that.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dm {

struct Cell {
  std::string file, name;
  std::vector<std::string> lines;
  const Cell* next = nullptr;
};

// Under the interpreter lock. It stays for good, and hides an earlier one with that file.
void name_cell(std::string file, std::string name, std::vector<std::string> lines);

// With no lock. Null for any other file.
const Cell* find_cell(std::string_view file);

}  // namespace dm
