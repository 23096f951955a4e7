// fi_read_loop BYTES READ_BYTES DEPTH ITERATIONS: the ceiling of the libfabric transport. One
// process reads another's buffer over the tcp provider on loopback, with nothing of shardwire in
// between, and both poll without a pause. Prints the median GB/s.
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Address = std::array<char, FI_NAME_MAX>;
constexpr std::uint64_t kKey = 1;

void check(std::int64_t status) {
  if (status < 0) throw std::runtime_error(fi_strerror(static_cast<int>(-status)));
}

/// On huge pages, as shardwire's buffers are.
std::span<char> filled_buffer(std::size_t size, char value) {
  void* pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  ::madvise(pages, size, MADV_HUGEPAGE);
  return {static_cast<char*>(std::memset(pages, value, size)), size};
}

/// It lasts until the process ends.
struct End {
  End() {
    fi_info* hints = fi_allocinfo();
    hints->caps = FI_RMA | FI_READ | FI_REMOTE_READ;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = ::strdup("tcp");
    fi_info* info = nullptr;
    check(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", nullptr, FI_SOURCE, hints, &info));
    fid_fabric* fabric = nullptr;
    check(fi_fabric(info->fabric_attr, &fabric, nullptr));
    check(fi_domain(fabric, info, &domain, nullptr));
    fi_cq_attr queue_attributes{.format = FI_CQ_FORMAT_CONTEXT};
    check(fi_cq_open(domain, &queue_attributes, &queue, nullptr));
    fi_av_attr table_attributes{.type = FI_AV_TABLE};
    check(fi_av_open(domain, &table_attributes, &table, nullptr));
    check(fi_endpoint(domain, info, &endpoint, nullptr));
    check(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV));
    check(fi_ep_bind(endpoint, &table->fid, 0));
    check(fi_enable(endpoint));
  }

  [[nodiscard]] std::size_t poll() const {
    std::array<fi_cq_entry, 16> entries{};
    const ssize_t count = fi_cq_read(queue, entries.data(), entries.size());
    if (count == -FI_EAGAIN) return 0;
    check(count);
    return count;
  }

  fid_domain* domain = nullptr;
  fid_cq* queue = nullptr;
  fid_av* table = nullptr;
  fid_ep* endpoint = nullptr;
};

[[noreturn]] void serve(std::size_t size, int address_pipe) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const End end;
  fid_mr* region = nullptr;
  check(fi_mr_reg(end.domain, filled_buffer(size, 1).data(), size, FI_REMOTE_READ, 0, kKey, 0,
                  &region, nullptr));
  Address address{};
  std::size_t length = address.size();
  check(fi_getname(&end.endpoint->fid, address.data(), &length));
  if (::write(address_pipe, address.data(), address.size()) < 0) check(-errno);
  for (;;) static_cast<void>(end.poll());
}

void read_all(const End& end, fi_addr_t owner, std::span<char> buffer, std::size_t read_bytes,
              std::size_t depth) {
  std::size_t outstanding = 0;
  for (std::size_t offset = 0; offset < buffer.size() || outstanding > 0;) {
    while (offset < buffer.size() && outstanding < depth) {
      const std::size_t length = std::min(read_bytes, buffer.size() - offset);
      const ssize_t status =
          fi_read(end.endpoint, &buffer[offset], length, nullptr, owner, offset, kKey, nullptr);
      if (status == -FI_EAGAIN) break;
      check(status);
      offset += length;
      ++outstanding;
    }
    outstanding -= end.poll();
  }
}

double measure(std::size_t size, std::size_t read_bytes, std::size_t depth,
               std::size_t iterations) {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0) check(-errno);
  if (::fork() == 0) serve(size, ends[1]);
  ::close(ends[1]);
  Address address{};
  if (::read(ends[0], address.data(), address.size()) <= 0) throw std::runtime_error("no owner");
  const End end;
  fi_addr_t owner = FI_ADDR_NOTAVAIL;
  check(fi_av_insert(end.table, address.data(), 1, &owner, 0, nullptr));

  const std::span<char> buffer = filled_buffer(size, 0);
  read_all(end, owner, buffer, read_bytes, depth);
  std::vector<double> rates;
  while (rates.size() < std::max<std::size_t>(iterations, 1)) {
    std::ranges::fill(buffer, 0);
    const auto start = std::chrono::steady_clock::now();
    read_all(end, owner, buffer, read_bytes, depth);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    rates.push_back(static_cast<double>(size) / time.count() / 1e9);
    if (std::memchr(buffer.data(), 0, size) != nullptr) throw std::runtime_error("a wrong byte");
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 5) throw std::runtime_error("it takes BYTES READ_BYTES DEPTH ITERATIONS");
    const auto number = [&](int index) { return std::stoull(argv[index]); };
    std::cout << measure(number(1), number(2), number(3), number(4)) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "fi_read_loop: " << error.what() << '\n';
    return 1;
  }
}
