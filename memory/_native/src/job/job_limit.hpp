// Rounds, in which all processes of a job take a fresh sample, and the limit that rests on them.
#pragma once

#include "job/job_figures.hpp"
#include "pool/purge.hpp"

namespace dm {

// Set by job.hpp: whether a member lives, and what the housekeeper does while it waits for a
// round. It stops waiting if that gives false.
extern bool (*is_member_alive)(JobRow&);
extern __thread bool (*while_waiting)();

// True if a member has died.
bool remove_dead(JobTable& table);

// A round, and the warning if the job is past its limit even without its caches.
void sample_job(JobTable& table);

// From now on the host pools ask the job, if there is one, before they commit pages.
void open_job_gate();

}  // namespace dm
