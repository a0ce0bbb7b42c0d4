// The status page's files, as they were when the program was built.
#pragma once

namespace shunter::api::status {

const char* Markup();
const char* Style();
const char* Script();

}  // namespace shunter::api::status
