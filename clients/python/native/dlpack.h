// DLPack capsules, in both directions.
#pragma once

#include <tuple>
#include <vector>

#include "clients/python/native/convert.h"

namespace shunter::python {

// A capsule for a row-major tensor in the buffer, which it keeps mapped. `type` is DLPack's code
// and number of bits.
Object ToDlpack(const client::Buffer& buffer, const client::MappedMemory& memory, uint64_t offset,
                std::tuple<uint8_t, uint8_t> type, std::vector<int64_t> shape, bool versioned);

// The address, type code, bits, shape and strides in a capsule, which is not consumed. There are no
// strides if it is row-major.
Object DescribeDlpack(PyObject* capsule);

}  // namespace shunter::python
