/* Both layers from C: a slice read through a registry, then a write between two endpoints. */
#include <shardwire/shardwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(shardwire_status status) {
  if (status == SHARDWIRE_OK) return;
  fprintf(stderr, "%s: %s\n", shardwire_status_name(status), shardwire_error_message());
  exit(1);
}

static bool read_a_column(void) {
  shardwire_registry* registry = NULL;
  shardwire_volume* volume = NULL;
  shardwire_client* client = NULL;
  check(shardwire_registry_create(NULL, &registry));
  check(shardwire_volume_create(shardwire_registry_address(registry), NULL, &volume));
  check(shardwire_client_create(shardwire_registry_address(registry), NULL, &client));

  float matrix[2][3] = {{1, 2, 3}, {4, 5, 6}};
  const shardwire_part whole = {.struct_size = sizeof whole,
                                .key = "w",
                                .data = matrix,
                                .dtype = "float32",
                                .dims = 2,
                                .shape = (int64_t[]){2, 3}};
  check(shardwire_put(volume, &whole, 1, NULL));

  float column[2] = {0};
  shardwire_part box = whole;
  box.data = column;
  box.shape = (int64_t[]){2, 1};
  box.offsets = (int64_t[]){0, 2};
  shardwire_report report = {.struct_size = sizeof report};
  check(shardwire_get(client, &box, 1, NULL, &report));
  printf("read the column %g, %g over %s\n", column[0], column[1], report.transport);

  shardwire_client_destroy(client);
  shardwire_volume_destroy(volume);
  shardwire_registry_destroy(registry);
  return column[0] == 3 && column[1] == 6;
}

static bool write_a_greeting(void) {
  char inbox[16] = "";
  shardwire_endpoint* owner = NULL;
  shardwire_region* destination = NULL;
  shardwire_bytes* descriptor = NULL;
  check(shardwire_endpoint_create(NULL, &owner));
  check(shardwire_register_memory(owner, inbox, sizeof inbox, SHARDWIRE_REGION_WRITABLE,
                                  &destination));
  check(shardwire_region_descriptor(destination, &descriptor));

  /* The descriptor is all that the writer needs, and it could be in another process. */
  char greeting[] = "hello";
  shardwire_endpoint* writer = NULL;
  shardwire_region* source = NULL;
  shardwire_remote_region* remote = NULL;
  check(shardwire_endpoint_create(NULL, &writer));
  check(shardwire_register_memory(writer, greeting, sizeof greeting, 0, &source));
  check(shardwire_import_region(writer, shardwire_bytes_data(descriptor),
                                shardwire_bytes_size(descriptor), &remote));

  const shardwire_copy copy = {.local = source, .remote = remote, .run_length = sizeof greeting};
  const shardwire_call_options options = {
      .struct_size = sizeof options, .notify = "done", .notify_size = 4};
  shardwire_batch* batch = NULL;
  shardwire_transfer* transfer = NULL;
  check(shardwire_prepare_write(writer, &copy, 1, NULL, &batch));
  check(shardwire_batch_post(batch, &options, &transfer));

  shardwire_bytes* message = NULL;
  check(shardwire_take_notification(owner, 60, &message, NULL));
  printf("'%s' came after '%s'\n", shardwire_bytes_data(message), inbox);
  const bool arrived = message != NULL && strcmp(inbox, greeting) == 0;
  check(shardwire_transfer_wait(transfer, NULL));

  shardwire_bytes_destroy(message);
  shardwire_bytes_destroy(descriptor);
  shardwire_transfer_destroy(transfer);
  shardwire_batch_destroy(batch);
  shardwire_remote_region_destroy(remote);
  shardwire_region_destroy(source);
  shardwire_region_destroy(destination);
  shardwire_endpoint_destroy(writer);
  shardwire_endpoint_destroy(owner);
  return arrived;
}

int main(void) {
  return read_a_column() && write_a_greeting() ? 0 : 1;
}
