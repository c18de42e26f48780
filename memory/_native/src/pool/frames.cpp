#include "pool/frames.hpp"

#include <cstring>

#include "os/text.hpp"

namespace dm {

bool Frame::seems_installed() const {
  for (const char* part : {"-packages/", "/lib/python3", "/lib64/python3", "<frozen "})
    if (std::strstr(file, part)) return true;
  return false;
}

std::vector<Frame> split_frames(std::string_view text) {
  auto next = [](const char* field) { return std::strchr(field, 0) + 1; };
  std::vector<Frame> frames;
  for (const char* at = text.data(); at < text.data() + text.size();
       at = next(frames.back().function))
    frames.push_back({at, next(at), next(next(at))});
  return frames;
}

std::string json_frames(const std::vector<Frame>& frames) {
  std::string all;
  for (auto [file, line, function] : frames)
    all += (all.empty() ? "[" : ",[") + json_string(file) + "," + line + "," +
           json_string(function) + "]";
  return "\"frames\":[" + all + "]";
}

}  // namespace dm
