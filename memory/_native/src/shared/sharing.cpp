#include "shared/sharing.hpp"

namespace dm {

Hold::~Hold() {
  if (!in_) return;
  Range pages = addresses.inner(SYSTEM_PAGE);
  if (received_ && pages.size() && is_worth_scrubbing(addresses.size()))
    reset_attributes(pages, false);
  Block* b = nullptr;
  try {
    SharingLock lock(sharing_mutex);
    b = in_->let_go(record_);
  } catch (const std::bad_alloc&) {  // which leaks the block
  }
  if (b) free_block(b);
}

bool Hold::allocate(SharedPages& pages, u64 nbytes, Reach reach) {
  if (pages.pool->abandoned) return false;
  if (std::shared_ptr<Attachment> own = pages.attachment()) own->collect(reach != Reach::Cache);
  Block* b = dm::allocate(*pages.pool, nbytes, reach);
  std::shared_ptr<Attachment> in;
  std::optional<u32> record = b ? pages.publish(b, in) : std::nullopt;
  if (!record) return false;
  in_ = std::move(in);
  record_ = *record;
  block = b;
  addresses = {user_address(b), user_address(b) + nbytes};
  return true;
}

int Hold::send(Ticket& ticket, int& descriptor) const {
  SharingLock lock(sharing_mutex);
  ticket = {};
  descriptor = in_->file.descriptor();
  if (descriptor < 0) return EBADF;
  std::optional<Ticket> posted = in_->send(record_);
  if (!posted) return errno;
  ticket = *posted;
  in_->sends = true;
  return 0;
}

Ticket Hold::identify(int& descriptor) const {
  SharingLock lock(sharing_mutex);
  descriptor = in_->file.descriptor();
  return {in_->table.token(), record_, in_->table.generation(record_), 0, 0, Ticket::NO_MESSAGE, 0};
}

int Hold::receive(const Ticket& ticket, int descriptor, Pool& counting, bool may_be_sent) {
  {
    SharingLock lock(sharing_mutex);
    auto found = attachments.find(ticket.token);
    if (found == attachments.end()) {
      if (descriptor < 0) return EBADF;
      std::shared_ptr<Attachment> joined = Attachment::join(descriptor, ticket.token);
      if (!joined) return errno;
      found = attachments.emplace(ticket.token, std::move(joined)).first;
    }
    SharedFile& file = found->second->file;
    if (descriptor >= 0 && file.descriptor() < 0)
      file.replace_descriptor(SharedFile::reopen(descriptor));
    found->second->sends |= may_be_sent;
    addresses = found->second->receive(ticket);
    if (!addresses.size()) return errno;
    in_ = found->second;
    record_ = ticket.record;
    block = in_->counted_block(record_);
    received_ = !in_->owner;
  }
  if (!block) count_in(counting);
  return block ? 0 : ENOMEM;
}

bool Hold::is_sole() const {
  SharingLock lock(sharing_mutex);
  return in_->owner && !in_->table.has_more_than(record_, HolderTable::HOLD);
}

void Hold::count_in(Pool& counting) {
  Block* b = adopt_unlimited(counting, addresses.from, addresses.size());
  {
    SharingLock lock(sharing_mutex);
    if (!in_->counted_block(record_)) std::swap(in_->counted_block(record_), b);
    block = in_->counted_block(record_);
  }
  if (b) free_block(b);  // another thread has counted it meanwhile
}

bool is_held(const Ticket& ticket) {
  SharingLock lock(sharing_mutex);
  auto found = attachments.find(ticket.token);
  return found != attachments.end() && found->second->is_current(ticket);
}

bool has_unread_messages() {
  SharingLock lock(sharing_mutex);
  return std::any_of(attachments.begin(), attachments.end(),
                     [](auto& each) { return each.second->has_unread_messages(); });
}

int try_sharing() {
  SharingLock lock(sharing_mutex);
  std::shared_ptr<Attachment> made = Attachment::create(nullptr);
  return made && Attachment::join(made->file.descriptor(), made->table.token()) ? 0 : errno;
}

}  // namespace dm
