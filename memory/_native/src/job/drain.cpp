#include "job/drain.hpp"

namespace dm {

void Drain::wait(double seconds) { sleep_while(file_->table().hub.bell, bell_, seconds, true); }

std::vector<Drain::Load> Drain::take() {
  JobTable& table = file_->table();
  bell_ = table.hub.bell;
  std::vector<Load> loads;
  for (u32 row = 0; row < std::min<u32>(table.rows_used, JobTable::ROWS); ++row) {
    RowState state = table.rows[row].state;
    if (state != RowState::Live && state != RowState::Gone) continue;
    Area& area = areas_[row];
    if (!area && !(area = file_->map_area(row, true))) continue;
    Load load;
    load.count = area.channel().drain(load.events, load.notes);
    load.serial = area->serial;
    load.pid = area->pid ? area->pid : area->inner_pid;
    load.name = area->name.read();
    load.lost = area.channel().lost;
    load.is_last = state == RowState::Gone;
    loads.push_back(std::move(load));
    if (state != RowState::Gone) continue;
    advise({area.range().from + Area::HEAD, area.range().to}, MADV_REMOVE);
    areas_.erase(row);
    table.rows[row].state = RowState::Free;
  }
  return loads;
}

void Drain::close() {
  JobTable& table = file_->table();
  table.hub.is_open = false;
  for (JobRow& row : table.rows) {
    RowState gone = RowState::Gone;
    if (row.state == gone) row.state.compare_exchange_strong(gone, RowState::Free);
  }
  areas_.clear();
}

}  // namespace dm
