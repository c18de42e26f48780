// An intrusive list, so that freeing never allocates and never fails.
#pragma once

namespace dm {

template <typename T>
struct Links {
  T *prev, *next;
};

// It is circular: its last item is the one before its first.
template <typename T, Links<T>& (*links)(T*)>
struct List {
  T* first = nullptr;

  void push_back(T* item) {
    if (!first) {
      links(item) = {item, item};
      first = item;
      return;
    }
    T* last = links(first).prev;
    links(item) = {last, first};
    links(last).next = links(first).prev = item;
  }

  void push_front(T* item) {
    push_back(item);
    first = item;
  }

  void remove(T* item) {
    auto [prev, next] = links(item);
    links(prev).next = next;
    links(next).prev = prev;
    if (first == item) first = next == item ? nullptr : next;
  }

  // Null after the last.
  T* after(T* item) const { return links(item).next == first ? nullptr : links(item).next; }
};

}  // namespace dm
