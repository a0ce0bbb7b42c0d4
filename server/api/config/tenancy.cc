#include "server/api/config/tenancy.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "base/status.h"
#include "server/api/config/flags.h"

namespace shunter::api {
namespace {

using Section = ConfigFile::Section;

constexpr const char* kDefault = "default";
constexpr size_t kMaxDomains = 64;
constexpr size_t kMaxTenants = 1024;
constexpr size_t kMaxCredentials = 4096;
constexpr uint64_t kMaxTokenFileBytes = 64 << 10;

absl::Status Refuse(const std::string& where, const std::string& problem) {
  return absl::InvalidArgumentError(where + ": " + problem);
}

absl::Status CheckCount(const ConfigFile& file, const std::vector<Section>& all, size_t limit) {
  if (all.size() <= limit) return absl::OkStatus();
  return Refuse(file.Where(all[limit]),
                absl::StrCat("there are ", all.size(), " of these; the limit is ", limit));
}

absl::StatusOr<DomainSettings> ReadDomain(const ConfigFile& file, const Section& section,
                                          const DomainSettings& usual) {
  if (section.name == kDefault) {
    return Refuse(file.Where(section), "the default domain's keys go at the top of the file");
  }
  DomainSettings domain = {
      .name = section.name, .devices = usual.devices, .memory_budget = usual.memory_budget};
  domain.origins.in_file["devices"] = usual.origins.Of("devices");
  CLI::App options;
  DeclareDomain(options, domain);
  RETURN_IF_ERROR(file.Apply(section, options, domain.origins));
  return domain;
}

absl::Status ReadTenant(const ConfigFile& file, const Section& section,
                        std::vector<DomainSettings>& domains) {
  control::TenantSettings tenant = {.name = section.name};
  std::string name = kDefault;
  CLI::App options;
  options.add_option("--domain", name);
  DeclareTenant(options, tenant);
  Origins origins;
  RETURN_IF_ERROR(file.Apply(section, options, origins));

  const auto domain =
      std::ranges::find(domains, name == kDefault ? "" : name, &DomainSettings::name);
  if (domain == domains.end()) {
    return Refuse(origins.Of("domain"), "there is no [domains." + Printable(name) + "]");
  }
  if (tenant.name != kDefault) {
    domain->tenants.push_back(std::move(tenant));
  } else if (domain == domains.begin()) {
    domain->tenants.front() = std::move(tenant);
  } else {
    return Refuse(origins.Of("domain"), "the default tenant is always in the default domain");
  }
  return absl::OkStatus();
}

absl::StatusOr<Credential::Digest> ReadToken(std::string token, const std::string& file) {
  if (!file.empty()) {
    ASSIGN_OR_RETURN(token, ReadFile(file, kMaxTokenFileBytes));
    absl::StripAsciiWhitespace(&token);
  }
  RETURN_IF_ERROR(CheckToken(token));
  return DigestOf(token);
}

absl::StatusOr<Credential> ReadCredential(const ConfigFile& file, const Section& section,
                                          const std::set<std::string>& tenants,
                                          Settings& settings) {
  Credential credential = {.tenant = kDefault};
  std::vector<std::string> roles;
  std::string token;
  std::string token_file;
  CLI::App options;
  options.add_option("--tenant", credential.tenant);
  options.add_option("--roles", roles)->check(CLI::IsMember({"invoke", "load", "admin"}));
  options.add_option("--token", token);
  options.add_option("--token-file", token_file)->type_name("FILE");
  options.add_option("--certificate-name", credential.name);
  for (const char* name : {"--uid", "--gid"}) {
    options.add_option(name, credential.id)
        ->type_name("N")
        ->check(CLI::Range(int64_t{0}, int64_t{UINT32_MAX} - 1).description(""));
  }
  Origins origins;
  RETURN_IF_ERROR(file.Apply(section, options, origins));

  const auto has = [&](const char* key) { return origins.in_file.contains(key); };
  if (!has("tenant") || !has("roles")) {
    return Refuse(file.Where(section), "it needs both tenant and roles");
  }
  if (origins.in_file.size() != 3) {
    return Refuse(file.Where(section),
                  "it needs just one of token, token-file, certificate-name, uid and gid");
  }
  if (!tenants.contains(credential.tenant)) {
    return Refuse(origins.Of("tenant"),
                  "there is no [tenants." + Printable(credential.tenant) + "]");
  }
  const auto lists = [&](const char* role) { return std::ranges::count(roles, role) > 0; };
  credential.roles = {.invoke = lists("invoke"), .load = lists("load"), .admin = lists("admin")};

  if (has("uid") || has("gid")) {
    credential.kind = has("uid") ? Credential::Kind::kUser : Credential::Kind::kGroup;
  } else if (has("certificate-name")) {
    if (settings.tls_client_ca.empty()) {
      return Refuse(origins.Of("certificate-name"), "it needs tls-client-ca");
    }
    credential.kind = Credential::Kind::kCertificate;
  } else {
    const absl::StatusOr<Credential::Digest> digest = ReadToken(token, token_file);
    RETURN_IF_ERROR(
        WithContext(digest.status(), origins.Of(has("token") ? "token" : "token-file")));
    credential.token = *digest;
    settings.token_files.insert(has("token") ? settings.config : token_file);
  }
  return credential;
}

absl::Status ReadCredentials(const ConfigFile& file, const std::vector<Section>& tenants,
                             Settings& settings) {
  std::set<std::string> names = {kDefault};
  for (const Section& tenant : tenants) names.insert(tenant.name);
  ASSIGN_OR_RETURN(const std::vector<Section> sections, file.Listed("credentials"));
  RETURN_IF_ERROR(CheckCount(file, sections, kMaxCredentials));
  for (const Section& section : sections) {
    ASSIGN_OR_RETURN(Credential credential, ReadCredential(file, section, names, settings));
    for (size_t index = 0; index < settings.credentials.size(); ++index) {
      if (!settings.credentials[index].SameProofAs(credential)) continue;
      return Refuse(file.Where(section),
                    absl::StrCat("it has the same token, name or id as the one at line ",
                                 sections[index].table->source().begin.line));
    }
    settings.credentials.push_back(std::move(credential));
  }
  const auto other = std::ranges::find_if(tenants, [](auto& one) { return one.name != kDefault; });
  if (!sections.empty() || other == tenants.end()) return absl::OkStatus();
  return Refuse(file.Where(*other),
                "with no [[credentials]], every client would be the default tenant");
}

// Its workers would only take memory.
absl::Status DropDefaultDomainIfUnused(Settings& settings) {
  const DomainSettings& usual = settings.domains.front();
  if (settings.domains.size() == 1 || usual.tenants.size() > 1 ||
      std::ranges::count(settings.credentials, kDefault, &Credential::tenant) > 0) {
    return absl::OkStatus();
  }
  if (!usual.model_repositories.empty()) {
    return Refuse(usual.origins.Of("model-repository"),
                  "it is for the default domain, which has no tenant");
  }
  settings.domains.erase(settings.domains.begin());
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadTenancy(const ConfigFile& file, DomainSettings usual, Settings& settings) {
  ASSIGN_OR_RETURN(const std::vector<Section> domains, file.Named("domains"));
  ASSIGN_OR_RETURN(const std::vector<Section> tenants, file.Named("tenants"));
  RETURN_IF_ERROR(CheckCount(file, domains, kMaxDomains));
  RETURN_IF_ERROR(CheckCount(file, tenants, kMaxTenants));
  settings.domains = {std::move(usual)};
  for (const Section& section : domains) {
    ASSIGN_OR_RETURN(DomainSettings domain, ReadDomain(file, section, settings.domains.front()));
    settings.domains.push_back(std::move(domain));
  }
  for (const Section& section : tenants) {
    RETURN_IF_ERROR(ReadTenant(file, section, settings.domains));
  }
  for (size_t index = 0; index < domains.size(); ++index) {
    if (settings.domains[index + 1].tenants.size() > 1) continue;
    return Refuse(file.Where(domains[index]), "no tenant has this as its domain");
  }
  RETURN_IF_ERROR(ReadCredentials(file, tenants, settings));
  return DropDefaultDomainIfUnused(settings);
}

}  // namespace shunter::api
