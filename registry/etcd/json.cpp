// Boost.JSON's own code. Debian's static build of it cannot go into a shared library, and its
// shared build would be one more thing to deploy.
#include <boost/json/src.hpp>
