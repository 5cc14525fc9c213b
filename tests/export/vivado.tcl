# Stands in for Vivado: runs a script, and logs each Vivado command as a line of tab-separated
# words. The core meets timing at FASTEST_MHZ and below. TROUBLE is a dictionary from a pattern for
# the project's folder to a command that then fails, or to `unrouted` or `hold`.

set log [open $env(VIVADO_LOG) w]
fconfigure $log -buffering line

proc option {words name} {
    return [lindex $words [expr {[lsearch -exact $words $name] + 1}]]
}

proc slack_ns {} {
    return [expr {[get_property PERIOD core_clk] - round(1e6 / $::env(FASTEST_MHZ)) / 1e3}]
}

proc answer {command words} {
    set last [lindex $words end]
    if {$command eq $::trouble} { error "$command failed" }
    switch -glob -- $command {
        get_board_parts { return kv260_som }
        get_clocks - get_bd_* - create_bd_cell - create_bd_port { return $last }
        get_pins { return [expr {[llength $words] == 1 ? $last : "pin"}] }
        get_cells { return [expr {[string match *BUFGCE* $last] && !$::gated ? "" : "cell"}] }
        all_registers - filter { return [lindex $words [expr {$command ne "filter"}]]/cells }
        get_* - current_* - make_wrapper { return object }
        version { return 2024.1 }
        add_files {
            set source [open [lindex $last 0]]
            if {[string match */npu.v [lindex $last 0]]} {
                set ::gated [string match *BUFGCE* [read $source]]
            }
            close $source
        }
        write_bitstream { close [open $last w] }
        report_route_status { return [expr {($last eq "ROUTED_FULLY") != ($::trouble eq "unrouted")}] }
        report_timing_summary {
            if {[slack_ns] < -1e-6 || $::trouble eq "hold"} { return "Timing constraints are not met." }
            return "All user specified timing constraints are met."
        }
        create_project {
            file mkdir $last
            close [open object w]
            set ::trouble ""
            dict for {pattern what} $::env(TROUBLE) {
                if {[string match $pattern $last]} { set ::trouble $what }
            }
        }
        update_timing { set ::mhz(core_clk) [expr {$::vco_mhz / $::divide}] }
        set_property {
            switch -- [lindex $words 0] {
                CONFIG.CLKOUT1_REQUESTED_OUT_FREQ {
                    set ::mhz(core_clk) [lindex $words 1]
                    set ::divide [expr {round(1500 / $::mhz(core_clk))}]
                    set ::vco_mhz [expr {$::divide * $::mhz(core_clk)}]
                }
                CONFIG.CLKOUT2_REQUESTED_OUT_FREQ { set ::mhz(axi_clk) [lindex $words 1] }
                CLKOUT0_DIVIDE_F { set ::divide [lindex $words 1] }
            }
        }
    }
}

proc get_property {name object} {
    switch -- $name {
        PERIOD { return [format %.3f [expr {1000.0 / $::mhz([file tail $object])}]] }
        SLACK { return [format %.3f [slack_ns]] }
        CLKOUT0_DIVIDE_F { return $::divide }
    }
    return $name
}

proc unknown {command args} {
    puts $::log [join [linsert $args 0 $command] \t]
    return [answer $command $args]
}

set trouble ""
source [option $argv -source]
