/* The C interface. Each call does what its namesake in the C++ headers does, and their comments
 * hold here too.
 *
 * - Any thread may make any call. No call throws, and none changes its outputs when it fails.
 * - A struct that starts with `struct_size` may grow in later releases. Set that field to its
 *   sizeof and zero the rest: zero is each option's default. NULL options are all defaults.
 *   The other structs never change, and nor do the numbers of the enums.
 * - A call copies the structs, arrays and text that it is given, but not tensors or contexts.
 * - A struct that the library hands over is read-only, and owns all that it points to. As it may
 *   grow too, a list of such structs is an array of pointers. An empty list may be NULL.
 * - Every handle, and every struct that is handed over, is destroyed once, in any order, when no
 *   call is using it. NULL is ignored. To end the calls of other threads first, use `_close`, after
 *   which all calls fail.
 * - A callback that returns a status other than SHARDWIRE_OK fails its call with that status. Its
 *   arguments are valid until it returns. It must not unwind or jump out.
 * - Memory may be the host's or a GPU's. */
#pragma once

#include "shardwire/c/base.h"
#include "shardwire/c/endpoint.h"
#include "shardwire/c/keys.h"
#include "shardwire/c/monitoring.h"
#include "shardwire/c/options.h"
#include "shardwire/c/parts.h"
#include "shardwire/c/queue.h"
#include "shardwire/c/reports.h"
#include "shardwire/c/survey.h"
#include "shardwire/c/sync.h"
#include "shardwire/c/transfer.h"
