// What the C++ tests share.

#include <cstdlib>
#include <string>

#include <streampool.hpp>

#define EXPECT(...)                                                                                \
    do {                                                                                           \
        if (__VA_ARGS__) break;                                                                    \
        std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #__VA_ARGS__);                     \
        std::exit(1);                                                                              \
    } while (0)

constexpr std::size_t MIB = 1 << 20;

// Whether `call` throws an `Exception` whose text has `words`.
template <class Exception, class Call>
bool throws(const char* words, Call call) {
    try {
        call();
    } catch (const Exception& exception) {
        return std::string(exception.what()).find(words) != std::string::npos;
    }
    return false;
}

template <class Resource>
streampool_stats_t stats(const Resource& resource) {
    streampool_stats_t stats{};
    stats.struct_size = sizeof stats;
    EXPECT(streampool_pool_stats(resource.pool(), &stats) == STREAMPOOL_SUCCESS);
    return stats;
}
