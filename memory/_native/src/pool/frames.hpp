// Reading the frames that `interpreter.write_frames` has written.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dm {

// It points into the text that it was split from.
struct Frame {
  const char *file, *line, *function;

  // By the look of its path. The report decides again, with more care.
  bool seems_installed() const;
};

std::vector<Frame> split_frames(std::string_view text);

// `"frames":[[file, line, function], ...]`
std::string json_frames(const std::vector<Frame>& frames);

}  // namespace dm
