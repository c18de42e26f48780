#include "record/cells.hpp"

#include <atomic>

namespace dm {

static std::atomic<const Cell*>& cells_like(std::string_view file) {
  static std::atomic<const Cell*> lists[256];
  return lists[std::hash<std::string_view>{}(file) % std::size(lists)];
}

void name_cell(std::string file, std::string name, std::vector<std::string> lines) {
  auto& list = cells_like(file);
  list = new Cell{std::move(file), std::move(name), std::move(lines), list};
}

const Cell* find_cell(std::string_view file) {
  const Cell* cell = cells_like(file);
  while (cell && cell->file != file) cell = cell->next;
  return cell;
}

}  // namespace dm
