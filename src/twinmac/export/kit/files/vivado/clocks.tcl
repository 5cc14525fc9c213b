# The arrays' clock gate, and a slower core clock for a design that is already routed.

proc pins {cells name} {
    return [get_pins -of_objects $cells -filter "REF_PIN_NAME == $name"]
}

proc clock_of {name} {
    return [get_clocks -of_objects [get_pins system_i/clocks/$name]]
}

proc frequency_hz {name} {
    return [expr {round(1e9 / [get_property PERIOD [clock_of $name]])}]
}

proc set_up_clock_gate {} {
    set gate [get_cells -quiet -hierarchical -filter {REF_NAME == BUFGCE && NAME =~ system_i/npu/*}]
    if {$gate eq ""} {
        return
    }
    # The gate sits at the root of its clock tree and its enable comes from a leaf, a whole tree
    # later. The arrays get no work until it has had this many clocks.
    set_multicycle_path -setup -to [pins $gate CE] $::gate_clocks
    set_multicycle_path -hold -to [pins $gate CE] [expr {$::gate_clocks - 1}]

    # Synthesis leaves it behind the core clock's buffer, a whole clock tree late. Feed it from that
    # buffer's source instead, and have the two trees matched.
    set input [pins $gate I]
    set core_net [get_nets -of_objects $input]
    set driver [get_pins -leaf -of_objects $core_net -filter {DIRECTION == OUT}]
    set buffer [get_cells -of_objects $driver]
    disconnect_net -net $core_net -objects $input
    connect_net -hierarchical -net [get_nets -of_objects [pins $buffer I]] -objects $input
    foreach cell [list $buffer $gate] {
        set_property CLOCK_DELAY_GROUP core [get_nets -of_objects [pins $cell O]]
    }
}

# Lengthens the core's period by what its worst path lacks. Returns whether any lacked something.
# The MMCM's first output divides in steps of an eighth, and nothing else in the design changes.
proc slow_the_core {} {
    set clock [clock_of core_clk]
    set slack_ns [get_property SLACK [get_timing_paths -setup -from $clock -to $clock]]
    if {$slack_ns >= 0} {
        return 0
    }
    set mmcm [get_cells -hierarchical -filter {REF_NAME =~ MMCM* && NAME =~ system_i/clocks/*}]
    set period_ns [get_property PERIOD $clock]
    set eighths [expr {8 * [get_property CLKOUT0_DIVIDE_F $mmcm]}]
    set needed [expr {max(ceil($eighths * (1 - $slack_ns / $period_ns)), $eighths + 1)}]
    set_property CLKOUT0_DIVIDE_F [format %.3f [expr {$needed / 8.0}]] $mmcm
    update_timing
    puts [format "The core missed by %.3f ns. Timing it again at %.1f MHz." \
        [expr {-$slack_ns}] [expr {[frequency_hz core_clk] / 1e6}]]
    return 1
}
