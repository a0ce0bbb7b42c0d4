#pragma once

namespace shunter::cpu {

// Makes oneDNN do the calling thread's work on that thread. Cheap.
void KeepOneDnnOnThisThread();

}  // namespace shunter::cpu
