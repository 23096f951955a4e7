// ThreadSanitizer notes which bytes sendmsg read only after the call has returned. By then the peer
// may have had them and let their owner overwrite them, which looks like a race. This notes the
// read before the call, as the linker's --wrap makes every sendmsg of a test come here.
#include <sys/socket.h>

#include <cstddef>
#include <span>

// NOLINTBEGIN(readability-identifier-naming): the linker and the sanitizer choose these names.
extern "C" {

void __tsan_read_range(void* address, std::size_t size);
void AnnotateIgnoreReadsBegin(const char* file, int line);
void AnnotateIgnoreReadsEnd(const char* file, int line);
ssize_t __real_sendmsg(int socket, const msghdr* message, int flags);

// NOLINTNEXTLINE(misc-use-internal-linkage)
ssize_t __wrap_sendmsg(int socket, const msghdr* message, int flags) {
  for (const iovec& piece : std::span(message->msg_iov, message->msg_iovlen)) {
    __tsan_read_range(piece.iov_base, piece.iov_len);
  }
  AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  const ssize_t sent = __real_sendmsg(socket, message, flags);
  AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
  return sent;
}
}
// NOLINTEND(readability-identifier-naming)
