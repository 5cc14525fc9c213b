# Builds npu.bit, and only from a design that meets timing. Run it in an empty folder.
# Read against AMD's KV260 platforms for Vivado 2022.1 and 2024.1.

set kit [file dirname [file dirname [file normalize [info script]]]]
source $kit/vivado/settings.tcl
source $kit/vivado/block_design.tcl
source $kit/vivado/clocks.tcl

# `variant` is the folder of npu.v.
proc synthesise {folder variant core_mhz} {
    create_project -force -part [get_property PART_NAME $::board] npu $folder
    set_property board_part $::board [current_project]
    add_files [list $::kit/$variant/npu.v $::kit/rtl/npu_wrapper.v $::kit/rtl/fan.v]
    update_compile_order -fileset sources_1

    create_system $core_mhz
    set system [get_files system.bd]
    set_property synth_checkpoint_mode None $system
    generate_target all $system
    add_files [list [make_wrapper -files $system -top]]
    set_property top system_wrapper [current_fileset]
    update_compile_order -fileset sources_1
    synth_design -top system_wrapper
    uplevel #0 [list source $::kit/vivado/constraints.xdc]
    set_up_clock_gate
}

proc implement {folder} {
    opt_design
    report_utilization -file $folder/utilization.txt
    report_control_sets -file $folder/control_sets.txt
    place_design -directive ExtraTimingOpt
    phys_opt_design -directive AggressiveExplore
    route_design -directive AggressiveExplore
    phys_opt_design -directive AggressiveExplore
    write_checkpoint -force $folder/routed.dcp
    if {![report_route_status -boolean_check ROUTED_FULLY] ||
        [report_route_status -boolean_check ERRORS_IN_ROUTES]} {
        error "some nets are not routed"
    }
}

# The summary's verdict covers setup, hold and pulse width.
proc meets_timing {folder} {
    set summary [report_timing_summary -max_paths 20 -return_string]
    write_text $folder/timing.txt $summary
    return [string match "*All user specified timing constraints are met*" $summary]
}

proc close_timing {folder} {
    # Jitter moves a little with the divider, so one step may not be enough.
    for {set steps 0} {![meets_timing $folder]} {incr steps} {
        if {$steps == 3 || ![slow_the_core]} {
            error "timing failed, and a slower core does not mend it: see build/$folder/timing.txt"
        }
    }
}

# No report is worth a bitstream.
proc write_reports {folder} {
    set core [clock_of core_clk]
    set axi [clock_of axi_clk]
    set synchronisers [concat $::core_synchronisers $::axi_synchronisers]
    foreach report [list \
        [list report_timing -from $core -to $axi -max_paths 20 -file $folder/core_to_axi.txt] \
        [list report_timing -from $axi -to $core -max_paths 20 -file $folder/axi_to_core.txt] \
        [list report_timing -to $synchronisers -max_paths 20 -file $folder/synchronisers.txt] \
        [list report_power -file $folder/power.txt]] {
        if {[catch $report cause]} {
            puts "[lindex $report 0] failed: $cause"
        }
    }
}

proc write_text {path text} {
    set file [open $path w]
    puts $file $text
    close $file
}

proc ship {folder variant} {
    write_reports $folder
    write_bitstream -force $folder/npu.bit
    set core_hz [frequency_hz core_clk]
    write_text clocks.dtsi \
        "$::core_property = <$core_hz>;\n$::axi_property = <[frequency_hz axi_clk]>;"
    write_text result.txt [format "Vivado %s built %s/npu.v.\n%s" [version -short] $variant \
        [format "Hardware %s met timing with the core at %.1f MHz." \
            $::hardware_hash [expr {$core_hz / 1e6}]]]
    file rename $folder/npu.bit npu.bit
}

set board [get_board_parts -quiet -latest_file_version *:kv260_som:*]
if {$board eq ""} {
    puts "Vivado does not know the KV260: add Kria SOMs to its installation."
    exit 1
}

# After any failure comes the design without a clock gate and with 64 fewer DSPs, at each clock.
set attempts [list rtl [lindex $core_mhz_choices 0]]
foreach core_mhz $core_mhz_choices {
    lappend attempts fallback $core_mhz
}
foreach {variant core_mhz} $attempts {
    set folder [format %s-%gmhz $variant $core_mhz]
    if {![catch {
        synthesise $folder $variant $core_mhz
        implement $folder
        close_timing $folder
        ship $folder $variant
    } cause]} {
        exit 0
    }
    puts "$variant/npu.v at $core_mhz MHz failed: $cause"
    file delete $folder/npu.bit
    catch close_project
}
puts "Every attempt failed, so there is no bitstream. Try a kit with a lower core clock."
exit 1
