// A library and a program for the corpus, which can forget to free.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void* volatile last;

void work(int pieces, int size, int leaks) {
  for (int i = 0; i < pieces; ++i) {
    last = memset(malloc(size), 1, size);
    if (!leaks) free(last);
  }
}

int main(int count, char** words) {
  for (int i = 0; i < 200; ++i) {
    work(1, 1 << 19, count > 1 && !strcmp(words[1], "leak"));
    usleep(10000);
  }
}
