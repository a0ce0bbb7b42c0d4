#include "clients/python/native/convert.h"

namespace shunter::python {

Object ToPython(const absl::Status& status) {
  if (status.ok()) return Own(Py_NewRef(Py_None));
  const Object module = Own(PyImport_ImportModule("shunter._error"));
  const Object type = Own(PyObject_GetAttrString(module.get(), "Error"));
  PyErr_SetObject(type.get(), Tuple(status.raw_code(), std::string(status.message())).get());
  throw Raised{};
}

Object ToPython(const std::string& text) {
  return Own(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

Object ToPython(client::DataType type) { return ToPython(static_cast<int32_t>(type)); }

Object ToPython(const client::Tensor& tensor) {
  const Object data = Own(PyByteArray_FromStringAndSize(
      tensor.data.data(), static_cast<Py_ssize_t>(tensor.data.size())));
  return Own(PyTuple_Pack(4, ToPython(tensor.name).get(), ToPython(tensor.type).get(),
                          ToPython(tensor.shape).get(), data.get()));
}

Object ToPython(const client::Resolution& resolution) {
  std::vector<std::vector<size_t>> lengths;
  lengths.reserve(resolution.lengths.size());
  for (const auto& [rows, count] : resolution.lengths) lengths.push_back({rows, count});
  return Tuple(resolution.device, resolution.outputs, lengths);
}

Object ToPython(const client::MappedMemory& memory) {
  return Tuple(reinterpret_cast<uintptr_t>(memory.bytes.data()), memory.cuda_device);
}

Object ToPython(const client::ExportedMemory& memory) {
  return Tuple(memory.fd, memory.size, memory.gpu_uuid, memory.vulkan_driver_uuid,
               memory.vulkan_memory_type);
}

Object ToPython(const client::Device& device) {
  return Tuple(device.name, device.target, device.description, device.uuid, device.architecture,
               device.memory_bytes, device.numa_node, device.ready, device.worker_pid);
}

Object ToPython(const client::DeviceList& list) { return Tuple(list.devices, list.missing); }

Object ToPython(const std::pair<const std::string, std::string>& pair) {
  return Tuple(pair.first, pair.second);
}

Object ToPython(const client::Dimension& dimension) {
  return Tuple(dimension.name, dimension.min, dimension.max);
}

Object ToPython(const client::Parameter& parameter) {
  return Tuple(parameter.name, parameter.type, parameter.shape, parameter.alignment,
               parameter.state, parameter.length);
}

Object ToPython(const client::Signature& signature) {
  return Tuple(signature.name, signature.dimensions, signature.inputs, signature.outputs);
}

Object ToPython(const client::ModuleInfo& module) {
  return Tuple(module.id, module.label, module.names, module.size_bytes, module.targets,
               module.entry_points, module.devices, module.quarantined);
}

}  // namespace shunter::python
