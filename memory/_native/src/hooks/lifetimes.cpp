#include "hooks/lifetimes.hpp"

namespace dm {

constexpr u64 ON_TRIAL = 2;  // in `x = f(x)` the first free comes after the second block
constexpr u64 BRIEF = 64;    // large blocks that are made during a brief one's life, at most
constexpr u64 MOST_SITES = 1 << 16;

Outlook Lifetimes::expect(u64 key) const {
  auto found = sites_.find(key);
  if (found == sites_.end()) return Outlook::Uncertain;
  const Site& site = found->second;
  if (site.credit && site.borrowing < site.span)
    return site.is_brief ? Outlook::Brief : Outlook::Uncertain;
  return site.made < ON_TRIAL ? Outlook::Uncertain : Outlook::Lasting;
}

Lifetimes::Birth Lifetimes::note_birth(u64 key, bool borrows) {
  if (!key) return {};
  if (sites_.size() == MOST_SITES) sites_.clear();
  Site& site = sites_[key];
  site.credit = minus(site.credit, 1);
  site.borrowing += borrows;
  return {key, site.made++, made_++, borrows};
}

void Lifetimes::note_death(const Birth& birth) {
  auto found = sites_.find(birth.site);
  if (found == sites_.end()) return;
  Site& site = found->second;
  ++site.credit;
  site.span = std::max(site.span, minus(site.made, birth.in_site));
  site.borrowing = minus(site.borrowing, birth.borrows);
  site.is_brief = made_ - birth.in_all <= BRIEF;
}

}  // namespace dm
