#pragma once

#include <map>
#include <string>

namespace shunter::api {

// Joins the domains' metrics into one page, where Prometheus wants each family once.
class MergedMetrics {
 public:
  // `page` is in Prometheus's text format, with comments before each family. Its samples get the
  // label `domain`, unless that is empty. It must need no escaping.
  void Add(const std::string& domain, const std::string& page);
  std::string Render() const;

 private:
  struct Family {
    std::string comments;
    std::string samples;
  };

  std::map<std::string, Family> families_;
};

}  // namespace shunter::api
