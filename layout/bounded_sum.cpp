#include "layout/bounded_sum.hpp"

#include <algorithm>
#include <numeric>
#include <span>

#include "core/checked.hpp"

namespace shardwire::layout {
namespace {

constexpr std::int64_t kSearchBudget = std::int64_t{1} << 22;

/// Folds each term into a finer one where their sums leave no holes. `terms` rise by step.
void absorb_multiples(std::vector<Term>& terms) {
  for (std::size_t fine = 0; fine < terms.size(); ++fine) {
    for (std::size_t coarse = fine + 1; coarse < terms.size(); ++coarse) {
      Term& kept = terms[fine];
      Term& other = terms[coarse];
      const std::int64_t ratio = other.step / kept.step;
      if (other.step % kept.step != 0 || ratio - 1 > kept.most) continue;
      kept.most += ratio * other.most;
      other.most = 0;
    }
  }
}

/// The coarsest terms add a multiple of their common divisor, so the finer ones must make up the
/// remainder. This settles interleaved views without a walk over their rows.
bool remainders_allow(std::span<const Term> terms, std::int64_t reach, std::int64_t target) {
  std::int64_t divisor = 0;
  for (std::size_t i = terms.size(); i-- > 0 && divisor != 1;) {
    divisor = std::gcd(divisor, terms[i].step);
    reach -= terms[i].step * terms[i].most;
    if (target % divisor > reach) return false;
  }
  return true;
}

/// `reach` is the largest sum of `terms`, and `target` lies in [0, reach].
bool search(std::span<const Term> terms, std::int64_t reach, std::int64_t target,
            std::int64_t& budget) {
  if (--budget < 0) {
    fail(ErrorCode::LimitExceeded,
         "the strides are too irregular to rule out overlapping elements; use plainer views");
  }
  if (!remainders_allow(terms, reach, target)) return false;
  if (terms.size() <= 1) return true;
  const auto [step, most] = terms.back();
  reach -= step * most;
  const std::int64_t fewest = target > reach ? divide_up(target - reach, step) : 0;
  for (std::int64_t times = std::min(most, target / step); times >= fewest; --times) {
    if (search(terms.first(terms.size() - 1), reach, target - (times * step), budget)) return true;
  }
  return false;
}

}  // namespace

bool can_sum_to(std::vector<Term> terms, std::int64_t target) {
  std::int64_t reach = 0;
  for (const Term& term : terms) reach = checked_add(reach, checked_multiply(term.step, term.most));
  if (target < 0 || target > reach) return false;

  const auto is_zero = [](const Term& term) { return term.step == 0 || term.most == 0; };
  std::erase_if(terms, is_zero);
  std::ranges::sort(terms, {}, &Term::step);
  absorb_multiples(terms);
  std::erase_if(terms, is_zero);
  std::int64_t budget = kSearchBudget;
  return search(terms, reach, target, budget);
}

}  // namespace shardwire::layout
