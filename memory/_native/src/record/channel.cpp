#include "record/channel.hpp"

#include "record/packing.hpp"

namespace dm {

u64 Channel::drain(std::string& packed, std::string& lines) {
  u64 events_end = events_written, notes_end = notes_written;  // in this order
  u64 count = std::min(events_end - events_read, EVENTS);
  u64 bytes = std::min(notes_end - notes_read, NOTE_BYTES);
  if (!count && !bytes) return 0;
  Packer packer;
  for (u64 at = events_end - count; at != events_end; ++at) packer.add(events[at % EVENTS]);
  packed = packer.take();
  u64 start = (notes_end - bytes) % NOTE_BYTES, first_part = std::min(bytes, NOTE_BYTES - start);
  lines.assign(notes + start, first_part).append(notes, bytes - first_part);
  events_read = events_end;
  notes_read = notes_end;
  ++reads;
  wake_all_processes(reads);
  return count;
}

}  // namespace dm
