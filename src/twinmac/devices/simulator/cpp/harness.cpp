// What surrounds the simulated NPU: two clocks, a reset, an AXI-Lite master and DDR. It computes
// nothing for the design. harness.py calls the functions at the end.

#include <memory>
#include <utility>
#include <vector>

#include "Vnpu.h"
#include "ddr.h"
#if VM_TRACE
#include "verilated_vcd_c.h"
#endif

namespace {

constexpr unsigned RESET_CYCLES = 32, REGISTER_TIMEOUT_CYCLES = 10'000;
constexpr uint8_t TRACE_RUNNING = 1 << 6;

struct Clock {
    CData& pin;
    double period_ps, rise_ps;
    double fall_ps = INFINITY;
    bool seen_low = false;
};

struct Event {
    uint64_t cycle, trace;
};

std::unique_ptr<VerilatedContext> make_context(const Settings& settings) {
    auto context = std::make_unique<VerilatedContext>();
    context->threads(1);
    context->randReset(settings.noise ? 2 : 0);
    context->randSeed(settings.seed + 1);  // 0 would ask for a seed from the system
    context->fatalOnError(false);  // a $fatal must not take Python with it
    context->traceEverOn(VM_TRACE);
    return context;
}

std::vector<AxiPins> master_pins(Vnpu& top) {
    return {
        AXI_PINS(top.m0_axi_),
#if PORTS > 1
        AXI_PINS(top.m1_axi_),
#endif
#if PORTS > 2
        AXI_PINS(top.m2_axi_),
        AXI_PINS(top.m3_axi_),
#endif
    };
}

class Harness {
    std::unique_ptr<VerilatedContext> context_;
    Vnpu top_;

public:
    Violations violations;
    Ddr ddr;
    bool recording = false;
    std::vector<Event> events;

    explicit Harness(const Settings& settings)
        : context_(make_context(settings)), top_(context_.get(), "twinmac"),
          ddr(settings, master_pins(top_), violations), stalls_(settings.stalls),
          random_(~settings.seed),
          core_{top_.core_clk, 1e6 / settings.core_mhz, 1e6 / settings.core_mhz},
          // Out of phase, so that the default clocks never rise together.
          axi_{top_.aclk, 1e6 / settings.axi_mhz, 1e6 / settings.axi_mhz + 100} {
#if VM_TRACE
        top_.trace(&waveform_, 99);
        waveform_.open(settings.waveform);
#endif
        top_.core_clk = top_.aclk = top_.aresetn = 0;
        top_.s_axi_arvalid = top_.s_axi_awvalid = top_.s_axi_wvalid = 0;
        top_.s_axi_rready = top_.s_axi_bready = 0;
        for (unsigned cycle = 0; cycle < RESET_CYCLES; ++cycle) {
            run_to_axi_edge();
            rise(axi_);
        }
        ddr.drive();
        top_.aresetn = 1;
        // The core leaves its reset some clocks after the bus.
        for (unsigned cycle = 0; cycle < RESET_CYCLES; ++cycle) axi_cycle();
    }

    ~Harness() {
        Verilated::threadContextp(context_.get());
        top_.final();
    }

    uint32_t read(uint32_t offset) {
        top_.s_axi_araddr = offset;
        Handshake address{top_.s_axi_arvalid, top_.s_axi_arready};
        Handshake answer{top_.s_axi_rready, top_.s_axi_rvalid};
        uint32_t value = 0;
        transact({&address, &answer}, top_.s_axi_rresp, [&] { value = top_.s_axi_rdata; });
        return value;
    }

    void write(uint32_t offset, uint32_t value) {
        top_.s_axi_awaddr = offset;
        top_.s_axi_wdata = value;
        top_.s_axi_wstrb = 0xF;
        Handshake address{top_.s_axi_awvalid, top_.s_axi_awready};
        Handshake data{top_.s_axi_wvalid, top_.s_axi_wready};
        Handshake answer{top_.s_axi_bready, top_.s_axi_bvalid};
        transact({&address, &data, &answer}, top_.s_axi_bresp, [] {});
    }

    bool wait(uint64_t cycles) {
        for (; cycles > 0 && !top_.irq && !violations.any(); --cycles) axi_cycle();
        return top_.irq;
    }

private:
    struct Handshake {
        CData &ours, &theirs;
        bool done = false;
    };

    // Complete each AXI-Lite handshake once. The last is the answer.
    template <class Action>
    void transact(const std::vector<Handshake*>& handshakes, CData& response, Action on_answer) {
        const Handshake* answer = handshakes.back();
        for (unsigned cycle = 0; !answer->done; ++cycle) {
            if (cycle == REGISTER_TIMEOUT_CYCLES)
                return violations.report("a register access was never answered");
            for (Handshake* handshake : handshakes)
                if (!handshake->done && random_() >= stalls_ * Random::max()) handshake->ours = 1;
            run_to_axi_edge();
            for (Handshake* handshake : handshakes)
                handshake->done |= handshake->ours && handshake->theirs;
            if (answer->done) {
                if (response != OKAY) violations.report("a register access was refused");
                on_answer();
            }
            axi_edge();
            for (Handshake* handshake : handshakes)
                if (handshake->done) handshake->ours = 0;
        }
    }

    void axi_cycle() {
        run_to_axi_edge();
        axi_edge();
    }

    void axi_edge() {
        ddr.sample();
        rise(axi_);
        ddr.drive();
        if (context_->gotError()) {
            violations.report("a primitive's model refused how it is used, as printed above");
            context_->gotError(false);
        }
    }

    // Stop just before the AXI clock rises, with the design's outputs settled.
    void run_to_axi_edge() {
        Verilated::threadContextp(context_.get());  // another simulator may have run last
        while (core_.rise_ps <= axi_.rise_ps) {
            prepare(core_);
            rise(core_);
            watch_trace();
        }
        prepare(axi_);
    }

    // A falling edge shares an evaluation with the other clock's rise wherever it can. Only a
    // waveform needs it at its own time.
    void prepare(const Clock& rising) {
        while (VM_TRACE) {
            Clock& falling = core_.fall_ps < axi_.fall_ps ? core_ : axi_;
            if (falling.fall_ps > rising.rise_ps) break;
            falling.pin = 0;
            evaluate(std::exchange(falling.fall_ps, INFINITY));
        }
        if (!rising.seen_low) evaluate(0);
    }

    void rise(Clock& clock) {
        clock.pin = 1;
        evaluate(clock.rise_ps);
        if (VM_TRACE) clock.fall_ps = clock.rise_ps + clock.period_ps / 2;
        else clock.pin = 0;
        clock.rise_ps += clock.period_ps;
    }

    void evaluate([[maybe_unused]] double now_ps) {
        top_.eval();
        core_.seen_low = !core_.pin;
        axi_.seen_low = !axi_.pin;
#if VM_TRACE
        dumped_ps_ = std::max<uint64_t>(now_ps, dumped_ps_ + 1);
        waveform_.dump(dumped_ps_);
#endif
    }

    void watch_trace() {
        const uint8_t trace = top_.activity;
        if (recording && trace & ~TRACE_RUNNING) events.push_back({run_cycle_, trace});
        run_cycle_ = trace & TRACE_RUNNING ? run_cycle_ + 1 : 0;
    }

    const double stalls_;
    Random random_;
    Clock core_, axi_;
    uint64_t run_cycle_ = 0;
#if VM_TRACE
    VerilatedVcdC waveform_;
    uint64_t dumped_ps_ = 0;
#endif
};

}  // namespace

// Verilator asks for this where a design has no time of its own.
double sc_time_stamp() { return 0; }

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT Harness* harness_open(const Settings* settings) { return new Harness(*settings); }
EXPORT void harness_close(Harness* harness) { delete harness; }
EXPORT uint32_t harness_read(Harness* harness, uint32_t offset) { return harness->read(offset); }
EXPORT bool harness_wait(Harness* harness, uint64_t cycles) { return harness->wait(cycles); }
EXPORT void harness_unmap(Harness* harness, uint64_t address) { harness->ddr.unmap(address); }
EXPORT const char* harness_violation(Harness* harness) { return harness->violations.collect(); }

EXPORT void harness_write(Harness* harness, uint32_t offset, uint32_t value) {
    harness->write(offset, value);
}

EXPORT void harness_map(Harness* harness, uint64_t address, uint8_t* data, uint64_t size) {
    harness->ddr.map(address, data, size);
}

EXPORT void harness_fail(Harness* harness, bool write, uint64_t after_bursts) {
    harness->ddr.fail(write, after_bursts);
}

EXPORT void harness_silence(Harness* harness, uint64_t after_bursts, uint64_t cycles) {
    harness->ddr.silence(after_bursts, cycles);
}

EXPORT void harness_record(Harness* harness, bool enabled) {
    harness->recording = enabled;
    harness->events.clear();
}

// Returns their number, and copies them unless `events` is null.
EXPORT uint64_t harness_events(Harness* harness, Event* events) {
    if (events) std::copy(harness->events.begin(), harness->events.end(), events);
    return harness->events.size();
}
