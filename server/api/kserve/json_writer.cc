#include "server/api/kserve/json_writer.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>

#include <cmath>
#include <map>

#include "absl/strings/str_format.h"
#include "server/api/kserve/utf8.h"

namespace shunter::api::kserve {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// `index` matters only if the field is repeated.
void WriteValue(const Message& message, const Field* field, int index, std::string& json) {
  const auto get = [&](auto single, auto repeated) -> decltype(auto) {
    const Reflection& reflection = *message.GetReflection();
    return field->is_repeated() ? (reflection.*repeated)(message, field, index)
                                : (reflection.*single)(message, field);
  };
  switch (field->cpp_type()) {
    case Field::CPPTYPE_BOOL:
      return WriteNumber(get(&Reflection::GetBool, &Reflection::GetRepeatedBool), json);
    case Field::CPPTYPE_INT32:
      return WriteNumber(get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32), json);
    case Field::CPPTYPE_INT64:
      return WriteNumber(get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64), json);
    case Field::CPPTYPE_UINT32:
      return WriteNumber(get(&Reflection::GetUInt32, &Reflection::GetRepeatedUInt32), json);
    case Field::CPPTYPE_UINT64:
      return WriteNumber(get(&Reflection::GetUInt64, &Reflection::GetRepeatedUInt64), json);
    case Field::CPPTYPE_FLOAT:
      return WriteNumber(get(&Reflection::GetFloat, &Reflection::GetRepeatedFloat), json);
    case Field::CPPTYPE_DOUBLE:
      return WriteNumber(get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble), json);
    case Field::CPPTYPE_STRING:
      return WriteString(get(&Reflection::GetString, &Reflection::GetRepeatedString), json);
    case Field::CPPTYPE_ENUM:
      return WriteString(get(&Reflection::GetEnum, &Reflection::GetRepeatedEnum)->name(), json);
    case Field::CPPTYPE_MESSAGE:
      return WriteMessage(field->is_repeated()
                              ? message.GetReflection()->GetRepeatedMessage(message, field, index)
                              : message.GetReflection()->GetMessage(message, field),
                          json);
  }
}

// Sorted, so that one message always gives one text.
void WriteMap(const Message& message, const Field* field, std::string& json) {
  const Reflection& reflection = *message.GetReflection();
  std::map<std::string, const Message*> entries;
  for (int index = 0; index < reflection.FieldSize(message, field); ++index) {
    const Message& entry = reflection.GetRepeatedMessage(message, field, index);
    std::string key;
    WriteValue(entry, field->message_type()->map_key(), 0, key);
    entries[key.starts_with('"') ? key : '"' + key + '"'] = &entry;
  }
  json.push_back('{');
  for (const auto& [key, entry] : entries) {
    WriteSeparator(json);
    json.append(key).push_back(':');
    WriteValue(*entry, field->message_type()->map_value(), 0, json);
  }
  json.push_back('}');
}

}  // namespace

void WriteString(std::string_view text, std::string& json) {
  json.push_back('"');
  while (!text.empty()) {
    const size_t length = CharacterLength(text);
    const auto first = static_cast<uint8_t>(text[0]);
    if (length == 0) {
      json.append("\\ufffd");
    } else if (first < ' ') {
      absl::StrAppendFormat(&json, "\\u%04x", first);
    } else {
      if (first == '"' || first == '\\') json.push_back('\\');
      json.append(text.substr(0, length));
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  json.push_back('"');
}

void WriteNumber(double number, std::string& json) {
  if (!std::isfinite(number)) {
    json.append(std::isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity");
    return;
  }
  std::array<char, 32> digits;
  const std::string_view text(digits.data(),
                              std::to_chars(digits.begin(), digits.end(), number).ptr);
  json.append(text);
  // Or a client would read an integer, and lose the sign of zero.
  if (text.find_first_of(".e") == std::string_view::npos) json.append(".0");
}

void WriteMessage(const Message& message, std::string& json) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const Reflection& reflection = *message.GetReflection();
  json.push_back('{');
  for (int number = 0; number < type.field_count(); ++number) {
    const Field* field = type.field(number);
    if (field->has_presence() && !reflection.HasField(message, field)) continue;
    WriteKey(field->name(), json);
    if (field->is_map()) {
      WriteMap(message, field, json);
    } else if (field->is_repeated()) {
      json.push_back('[');
      for (int index = 0; index < reflection.FieldSize(message, field); ++index) {
        WriteSeparator(json);
        WriteValue(message, field, index, json);
      }
      json.push_back(']');
    } else {
      WriteValue(message, field, 0, json);
    }
  }
  json.push_back('}');
}

void WriteSeparator(std::string& json) {
  if (json.back() != '{' && json.back() != '[') json.push_back(',');
}

void WriteKey(std::string_view key, std::string& json) {
  WriteSeparator(json);
  WriteString(key, json);
  json.push_back(':');
}

}  // namespace shunter::api::kserve
