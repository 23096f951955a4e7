/* What a read or a write did. report.hpp describes the fields. */
#pragma once

#include "shardwire/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An output: the caller sets `struct_size`, or passes NULL. */
typedef struct shardwire_report {
  size_t struct_size;
  char transport[32];
  char method[32];
  uint64_t useful_bytes;
  uint64_t wire_bytes;
  uint64_t operations;
  uint64_t staging_bytes;
  uint64_t version;
  double plan_seconds;
  double transfer_seconds;
  uint64_t failovers;
  double wait_seconds;
  uint64_t staged_bytes;
  uint64_t run_revision;
  double slowest_bytes_per_second;
} shardwire_report;

/* The traffic from one volume by one transport and one method. */
typedef struct shardwire_source_traffic {
  size_t struct_size;
  const char* source;
  const char* transport;
  const char* method;
  uint64_t useful_bytes;
  uint64_t wire_bytes;
  uint64_t operations;
  uint64_t staging_bytes;
  double seconds;
  const char* nics;
  const char* peer_nics;
} shardwire_source_traffic;

/* The parts of a report that have no fixed size. */
typedef struct shardwire_report_details {
  size_t struct_size;
  const char* table; /* The whole report, for people to read. */
  const char* run;
  const char* slowest_source;
  const shardwire_source_traffic* const* sources;
  size_t source_count;
  const char* const* missing_keys;
  size_t missing_key_count;
  const char* const* unread_keys;
  size_t unread_key_count;
} shardwire_report_details;

/* Those of the last shardwire_report that was filled in on this thread. */
SHARDWIRE_API shardwire_status shardwire_last_report(const shardwire_report_details** details);
SHARDWIRE_API void shardwire_report_details_destroy(const shardwire_report_details* details);

#ifdef __cplusplus
}
#endif
