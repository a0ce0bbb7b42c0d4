#pragma once

#include "shunter/client.h"

namespace shunter::cli {

struct TopOptions {
  double interval_seconds = 1;
  // One screen, after one interval, as when the output is no terminal.
  bool once = false;
  // The overview itself, once.
  bool json = false;
};

// On a terminal it goes on until `q` or a signal, and outlasts a restart of the daemon.
absl::Status Top(const client::Client& client, const TopOptions& options);

}  // namespace shunter::cli
