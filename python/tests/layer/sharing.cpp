// Sends tensors through the PyTorch layer on the simulator: to itself, and to PyTorch's allocator.

#define STREAMPOOL_LAYER_BACKEND "sim"
#include "../../streampool/_torch/layer/allocator.cpp"

#include "harness.hpp"

namespace {

using namespace streampool_torch;

// This is read before the layer is installed.
CUDAAllocator *const pytorchs = get();

// The text of the error, or nothing if the tensor opened at its own address.
std::string receive(CUDAAllocator *receiver, const ShareableHandle &sent, const void *expected) {
    try {
        const auto base = receiver->getIpcDevPtr(sent.handle);
        EXPECT(address(base.get()) + sent.offset == address(expected));
        return "";
    } catch (const c10::Error &error) {
        return error.what_without_backtrace();
    }
}

bool says(const std::string &text, const char *words) { return text.find(words) != text.npos; }

void send_tensors(bool on_slabs) {
    const auto first = get()->allocate(1000), second = get()->allocate(1000);
    const uint64_t calls = devices[0].source.stats().driver_calls;
    const ShareableHandle sent = get()->shareIpcHandle(second.get());
    EXPECT(devices[0].source.stats().driver_calls == calls);
    // PyTorch's receivers know a storage by these two.
    const ShareableHandle again = get()->shareIpcHandle(second.get());
    const ShareableHandle other = get()->shareIpcHandle(first.get());
    EXPECT(again.handle == sent.handle && again.offset == sent.offset);
    EXPECT(other.handle != sent.handle || other.offset != sent.offset);

    EXPECT(receive(get(), sent, second.get()).empty());
    const std::string refusal = receive(pytorchs, sent, second.get());
    EXPECT(on_slabs ? refusal.empty() : says(refusal, "from a future version of torch"));
    EXPECT(says(receive(get(), {0, "\2e" + std::string(40, '\0')}, nullptr), "expandable"));
    EXPECT(says(receive(get(), {0, sent.handle + "?"}, nullptr), on_slabs ? "not a" : "altered"));
}

}  // namespace

extern "C" void run_tests(bool on_slabs) {
    start();
    pytorchs->init(1);
    send_tensors(on_slabs);
    get()->emptyCache();
    EXPECT(devices[0].source.stats().reserved == 0);
}
