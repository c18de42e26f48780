#include "record/caller.hpp"

namespace dm {

Interpreter interpreter;

}  // namespace dm
