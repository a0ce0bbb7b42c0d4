#pragma once

#include "server/control/metrics_page.h"
#include "server/control/session.h"
#include "server/serving/models.h"

namespace shunter::serving {

// The models' statistics, as Triton's nv_inference_* metrics. Like those, they count only KServe's
// requests.
void ScrapeAsTriton(Models& models, const control::Services& services, control::MetricsPage& page);

}  // namespace shunter::serving
