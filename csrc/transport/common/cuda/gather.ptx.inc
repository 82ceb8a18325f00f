// Generated from gather.cu by `make ptx`.
R"ptx(
.version 8.0
.target sm_50
.address_size 64
	// .globl	tx_gather
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9all_hostsE = 1;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_35_bitE = 2;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_37_bitE = 4;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_50_bitE = 8;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_52_bitE = 16;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_53_bitE = 32;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_60_bitE = 64;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_61_bitE = 128;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_62_bitE = 256;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_70_bitE = 512;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_72_bitE = 1024;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_75_bitE = 2048;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_80_bitE = 4096;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_86_bitE = 8192;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_87_bitE = 16384;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_89_bitE = 32768;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_90_bitE = 65536;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail11all_devicesE = 131070;
.global .align 8 .b8 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target7is_hostE[8] = {1, 0, 0, 0, 0, 0, 0, 0};
.global .align 8 .b8 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target9is_deviceE[8] = {254, 255, 1, 0, 0, 0, 0, 0};
.global .align 8 .b8 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target10any_targetE[8] = {255, 255, 1, 0, 0, 0, 0, 0};
.global .align 8 .b8 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target9no_targetE[8];
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_35E = 35;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_37E = 37;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_50E = 50;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_52E = 52;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_53E = 53;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_60E = 60;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_61E = 61;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_62E = 62;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_70E = 70;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_72E = 72;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_75E = 75;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_80E = 80;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_86E = 86;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_87E = 87;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_89E = 89;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_90E = 90;
.global .align 4 .u32 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872tx6kernel8kThreadsE = 256;
.global .align 4 .u32 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872tx6kernel10kTileBytesE = 16384;
.visible .entry tx_gather(
	.param .align 8 .b8 tx_gather_param_0[24]
)
{
	.reg .pred 	%p<64>;
	.reg .b16 	%rs<7>;
	.reg .b32 	%r<125>;
	.reg .b64 	%rd<292>;
	mov.u64 	%rd260, 0;
	ld.param.v2.u32 	{%r120, %r25}, [tx_gather_param_0+16];
	ld.param.u64 	%rd126, [tx_gather_param_0+8];
	ld.param.u64 	%rd125, [tx_gather_param_0];
	cvta.to.global.u64 	%rd1, %rd125;
	cvta.to.global.u64 	%rd2, %rd126;
	mov.u32 	%r1, %ctaid.x;
	setp.lt.u32 	%p1, %r120, 2;
	@%p1 bra 	$L__BB0_4;
	mov.u32 	%r122, 0;
	mov.u32 	%r121, %r120;
$L__BB0_2:
	shr.u32 	%r27, %r120, 1;
	add.s32 	%r28, %r27, %r122;
	mul.wide.u32 	%rd128, %r28, 48;
	add.s64 	%rd129, %rd1, %rd128;
	ld.global.u32 	%r29, [%rd129+32];
	setp.le.u32 	%p2, %r29, %r1;
	selp.b32 	%r122, %r28, %r122, %p2;
	selp.b32 	%r121, %r121, %r28, %p2;
	sub.s32 	%r120, %r121, %r122;
	setp.gt.u32 	%p3, %r120, 1;
	@%p3 bra 	$L__BB0_2;
	cvt.u64.u32 	%rd260, %r122;
$L__BB0_4:
	mul.lo.s64 	%rd130, %rd260, 48;
	add.s64 	%rd131, %rd1, %rd130;
	ld.global.u64 	%rd5, [%rd131];
	ld.global.u64 	%rd6, [%rd131+8];
	ld.global.u64 	%rd7, [%rd131+16];
	ld.global.v2.u32 	{%r30, %r31}, [%rd131+32];
	ld.global.v2.u32 	{%r34, %r35}, [%rd131+40];
	cvt.u64.u32 	%rd8, %r31;
	sub.s32 	%r36, %r1, %r30;
	mul.wide.u32 	%rd132, %r36, 16384;
	ld.global.u64 	%rd133, [%rd131+24];
	sub.s64 	%rd134, %rd133, %rd132;
	setp.lt.u64 	%p4, %rd134, 16384;
	add.s64 	%rd135, %rd132, 16384;
	selp.b64 	%rd9, %rd133, %rd135, %p4;
	mov.u32 	%r37, %tid.x;
	mul.lo.s32 	%r38, %r35, %r37;
	cvt.u64.u32 	%rd136, %r38;
	add.s64 	%rd261, %rd132, %rd136;
	setp.ge.u64 	%p5, %rd261, %rd9;
	@%p5 bra 	$L__BB0_108;
	setp.eq.s32 	%p6, %r34, 0;
	add.s32 	%r39, %r35, -2;
	shf.l.wrap.b32 	%r12, %r39, %r39, 31;
	add.s32 	%r13, %r34, -1;
	shl.b32 	%r40, %r35, 8;
	cvt.u64.u32 	%rd11, %r40;
	@%p6 bra 	$L__BB0_97;
	mul.lo.s64 	%rd137, %rd8, 24;
	add.s64 	%rd138, %rd2, %rd137;
	add.s64 	%rd12, %rd138, 8;
	setp.eq.s32 	%p7, %r13, 0;
	@%p7 bra 	$L__BB0_83;
	add.s32 	%r14, %r34, -2;
	and.b32  	%r15, %r13, 3;
	sub.s32 	%r16, %r13, %r15;
$L__BB0_8:
	add.s32 	%r123, %r34, -1;
	add.s64 	%rd287, %rd261, %rd7;
	setp.lt.u32 	%p8, %r14, 3;
	mov.u64 	%rd286, 0;
	mov.u32 	%r124, %r16;
	@%p8 bra 	$L__BB0_42;
$L__BB0_9:
	cvt.u64.u32 	%rd17, %r123;
	add.s64 	%rd142, %rd17, %rd8;
	mul.lo.s64 	%rd143, %rd142, 24;
	add.s64 	%rd18, %rd2, %rd143;
	ld.global.u64 	%rd19, [%rd18];
	or.b64  	%rd144, %rd287, %rd19;
	and.b64  	%rd145, %rd144, -4294967296;
	setp.eq.s64 	%p9, %rd145, 0;
	@%p9 bra 	$L__BB0_11;
	rem.u64 	%rd265, %rd287, %rd19;
	bra.uni 	$L__BB0_12;
$L__BB0_11:
	cvt.u32.u64 	%r41, %rd19;
	cvt.u32.u64 	%r42, %rd287;
	rem.u32 	%r43, %r42, %r41;
	cvt.u64.u32 	%rd265, %r43;
$L__BB0_12:
	ld.global.u64 	%rd23, [%rd18+16];
	setp.eq.s64 	%p10, %rd23, 0;
	@%p10 bra 	$L__BB0_14;
	cvta.to.global.u64 	%rd146, %rd23;
	shl.b64 	%rd147, %rd265, 3;
	add.s64 	%rd148, %rd146, %rd147;
	ld.global.u64 	%rd265, [%rd148];
$L__BB0_14:
	or.b64  	%rd247, %rd287, %rd19;
	and.b64  	%rd246, %rd247, -4294967296;
	setp.eq.s64 	%p57, %rd246, 0;
	ld.global.u64 	%rd149, [%rd18+8];
	mul.lo.s64 	%rd150, %rd149, %rd265;
	add.s64 	%rd26, %rd150, %rd286;
	@%p57 bra 	$L__BB0_16;
	div.u64 	%rd266, %rd287, %rd19;
	bra.uni 	$L__BB0_17;
$L__BB0_16:
	cvt.u32.u64 	%r44, %rd19;
	cvt.u32.u64 	%r45, %rd287;
	div.u32 	%r46, %r45, %r44;
	cvt.u64.u32 	%rd266, %r46;
$L__BB0_17:
	cvt.u32.u64 	%r47, %rd17;
	add.s32 	%r48, %r47, -1;
	cvt.u64.u32 	%rd153, %r48;
	add.s64 	%rd154, %rd153, %rd8;
	mul.lo.s64 	%rd155, %rd154, 24;
	add.s64 	%rd30, %rd2, %rd155;
	ld.global.u64 	%rd31, [%rd30];
	or.b64  	%rd156, %rd266, %rd31;
	and.b64  	%rd157, %rd156, -4294967296;
	setp.eq.s64 	%p12, %rd157, 0;
	@%p12 bra 	$L__BB0_19;
	rem.u64 	%rd268, %rd266, %rd31;
	bra.uni 	$L__BB0_20;
$L__BB0_19:
	cvt.u32.u64 	%r49, %rd31;
	cvt.u32.u64 	%r50, %rd266;
	rem.u32 	%r51, %r50, %r49;
	cvt.u64.u32 	%rd268, %r51;
$L__BB0_20:
	ld.global.u64 	%rd35, [%rd30+16];
	setp.eq.s64 	%p13, %rd35, 0;
	@%p13 bra 	$L__BB0_22;
	cvta.to.global.u64 	%rd158, %rd35;
	shl.b64 	%rd159, %rd268, 3;
	add.s64 	%rd160, %rd158, %rd159;
	ld.global.u64 	%rd268, [%rd160];
$L__BB0_22:
	or.b64  	%rd249, %rd266, %rd31;
	and.b64  	%rd248, %rd249, -4294967296;
	setp.eq.s64 	%p58, %rd248, 0;
	ld.global.u64 	%rd161, [%rd30+8];
	mul.lo.s64 	%rd162, %rd161, %rd268;
	add.s64 	%rd38, %rd162, %rd26;
	@%p58 bra 	$L__BB0_24;
	div.u64 	%rd269, %rd266, %rd31;
	bra.uni 	$L__BB0_25;
$L__BB0_24:
	cvt.u32.u64 	%r52, %rd31;
	cvt.u32.u64 	%r53, %rd266;
	div.u32 	%r54, %r53, %r52;
	cvt.u64.u32 	%rd269, %r54;
$L__BB0_25:
	add.s32 	%r56, %r47, -2;
	cvt.u64.u32 	%rd165, %r56;
	add.s64 	%rd166, %rd165, %rd8;
	mul.lo.s64 	%rd167, %rd166, 24;
	add.s64 	%rd42, %rd2, %rd167;
	ld.global.u64 	%rd43, [%rd42];
	or.b64  	%rd168, %rd269, %rd43;
	and.b64  	%rd169, %rd168, -4294967296;
	setp.eq.s64 	%p15, %rd169, 0;
	@%p15 bra 	$L__BB0_27;
	rem.u64 	%rd271, %rd269, %rd43;
	bra.uni 	$L__BB0_28;
$L__BB0_27:
	cvt.u32.u64 	%r57, %rd43;
	cvt.u32.u64 	%r58, %rd269;
	rem.u32 	%r59, %r58, %r57;
	cvt.u64.u32 	%rd271, %r59;
$L__BB0_28:
	ld.global.u64 	%rd47, [%rd42+16];
	setp.eq.s64 	%p16, %rd47, 0;
	@%p16 bra 	$L__BB0_30;
	cvta.to.global.u64 	%rd170, %rd47;
	shl.b64 	%rd171, %rd271, 3;
	add.s64 	%rd172, %rd170, %rd171;
	ld.global.u64 	%rd271, [%rd172];
$L__BB0_30:
	or.b64  	%rd251, %rd269, %rd43;
	and.b64  	%rd250, %rd251, -4294967296;
	setp.eq.s64 	%p59, %rd250, 0;
	ld.global.u64 	%rd173, [%rd42+8];
	mul.lo.s64 	%rd174, %rd173, %rd271;
	add.s64 	%rd50, %rd174, %rd38;
	@%p59 bra 	$L__BB0_32;
	div.u64 	%rd272, %rd269, %rd43;
	bra.uni 	$L__BB0_33;
$L__BB0_32:
	cvt.u32.u64 	%r60, %rd43;
	cvt.u32.u64 	%r61, %rd269;
	div.u32 	%r62, %r61, %r60;
	cvt.u64.u32 	%rd272, %r62;
$L__BB0_33:
	add.s32 	%r64, %r47, -3;
	cvt.u64.u32 	%rd177, %r64;
	add.s64 	%rd178, %rd177, %rd8;
	mul.lo.s64 	%rd179, %rd178, 24;
	add.s64 	%rd54, %rd2, %rd179;
	ld.global.u64 	%rd55, [%rd54];
	or.b64  	%rd180, %rd272, %rd55;
	and.b64  	%rd181, %rd180, -4294967296;
	setp.eq.s64 	%p18, %rd181, 0;
	@%p18 bra 	$L__BB0_35;
	rem.u64 	%rd274, %rd272, %rd55;
	bra.uni 	$L__BB0_36;
$L__BB0_35:
	cvt.u32.u64 	%r65, %rd55;
	cvt.u32.u64 	%r66, %rd272;
	rem.u32 	%r67, %r66, %r65;
	cvt.u64.u32 	%rd274, %r67;
$L__BB0_36:
	ld.global.u64 	%rd59, [%rd54+16];
	setp.eq.s64 	%p19, %rd59, 0;
	@%p19 bra 	$L__BB0_38;
	cvta.to.global.u64 	%rd182, %rd59;
	shl.b64 	%rd183, %rd274, 3;
	add.s64 	%rd184, %rd182, %rd183;
	ld.global.u64 	%rd274, [%rd184];
$L__BB0_38:
	or.b64  	%rd253, %rd272, %rd55;
	and.b64  	%rd252, %rd253, -4294967296;
	setp.eq.s64 	%p60, %rd252, 0;
	ld.global.u64 	%rd185, [%rd54+8];
	mul.lo.s64 	%rd186, %rd185, %rd274;
	add.s64 	%rd286, %rd186, %rd50;
	@%p60 bra 	$L__BB0_40;
	div.u64 	%rd287, %rd272, %rd55;
	bra.uni 	$L__BB0_41;
$L__BB0_40:
	cvt.u32.u64 	%r68, %rd55;
	cvt.u32.u64 	%r69, %rd272;
	div.u32 	%r70, %r69, %r68;
	cvt.u64.u32 	%rd287, %r70;
$L__BB0_41:
	add.s32 	%r123, %r47, -4;
	add.s32 	%r124, %r124, -4;
	setp.ne.s32 	%p21, %r124, 0;
	@%p21 bra 	$L__BB0_9;
$L__BB0_42:
	setp.eq.s32 	%p22, %r15, 0;
	@%p22 bra 	$L__BB0_69;
	cvt.u64.u32 	%rd189, %r123;
	add.s64 	%rd190, %rd189, %rd8;
	mul.lo.s64 	%rd191, %rd190, 24;
	add.s64 	%rd70, %rd2, %rd191;
	ld.global.u64 	%rd71, [%rd70];
	or.b64  	%rd192, %rd287, %rd71;
	and.b64  	%rd193, %rd192, -4294967296;
	setp.eq.s64 	%p23, %rd193, 0;
	@%p23 bra 	$L__BB0_45;
	rem.u64 	%rd279, %rd287, %rd71;
	bra.uni 	$L__BB0_46;
$L__BB0_45:
	cvt.u32.u64 	%r72, %rd71;
	cvt.u32.u64 	%r73, %rd287;
	rem.u32 	%r74, %r73, %r72;
	cvt.u64.u32 	%rd279, %r74;
$L__BB0_46:
	ld.global.u64 	%rd75, [%rd70+16];
	setp.eq.s64 	%p24, %rd75, 0;
	@%p24 bra 	$L__BB0_48;
	cvta.to.global.u64 	%rd194, %rd75;
	shl.b64 	%rd195, %rd279, 3;
	add.s64 	%rd196, %rd194, %rd195;
	ld.global.u64 	%rd279, [%rd196];
$L__BB0_48:
	or.b64  	%rd255, %rd287, %rd71;
	and.b64  	%rd254, %rd255, -4294967296;
	setp.eq.s64 	%p61, %rd254, 0;
	ld.global.u64 	%rd197, [%rd70+8];
	mul.lo.s64 	%rd198, %rd197, %rd279;
	add.s64 	%rd286, %rd198, %rd286;
	@%p61 bra 	$L__BB0_50;
	div.u64 	%rd287, %rd287, %rd71;
	bra.uni 	$L__BB0_51;
$L__BB0_50:
	cvt.u32.u64 	%r75, %rd71;
	cvt.u32.u64 	%r76, %rd287;
	div.u32 	%r77, %r76, %r75;
	cvt.u64.u32 	%rd287, %r77;
$L__BB0_51:
	setp.eq.s32 	%p26, %r15, 1;
	@%p26 bra 	$L__BB0_69;
	add.s32 	%r78, %r123, -1;
	cvt.u64.u32 	%rd201, %r78;
	add.s64 	%rd202, %rd201, %rd8;
	mul.lo.s64 	%rd203, %rd202, 24;
	add.s64 	%rd82, %rd2, %rd203;
	ld.global.u64 	%rd83, [%rd82];
	or.b64  	%rd204, %rd287, %rd83;
	and.b64  	%rd205, %rd204, -4294967296;
	setp.eq.s64 	%p27, %rd205, 0;
	@%p27 bra 	$L__BB0_54;
	rem.u64 	%rd282, %rd287, %rd83;
	bra.uni 	$L__BB0_55;
$L__BB0_54:
	cvt.u32.u64 	%r79, %rd83;
	cvt.u32.u64 	%r80, %rd287;
	rem.u32 	%r81, %r80, %r79;
	cvt.u64.u32 	%rd282, %r81;
$L__BB0_55:
	ld.global.u64 	%rd87, [%rd82+16];
	setp.eq.s64 	%p28, %rd87, 0;
	@%p28 bra 	$L__BB0_57;
	cvta.to.global.u64 	%rd206, %rd87;
	shl.b64 	%rd207, %rd282, 3;
	add.s64 	%rd208, %rd206, %rd207;
	ld.global.u64 	%rd282, [%rd208];
$L__BB0_57:
	or.b64  	%rd257, %rd287, %rd83;
	and.b64  	%rd256, %rd257, -4294967296;
	setp.eq.s64 	%p62, %rd256, 0;
	ld.global.u64 	%rd209, [%rd82+8];
	mul.lo.s64 	%rd210, %rd209, %rd282;
	add.s64 	%rd286, %rd210, %rd286;
	@%p62 bra 	$L__BB0_59;
	div.u64 	%rd287, %rd287, %rd83;
	bra.uni 	$L__BB0_60;
$L__BB0_59:
	cvt.u32.u64 	%r82, %rd83;
	cvt.u32.u64 	%r83, %rd287;
	div.u32 	%r84, %r83, %r82;
	cvt.u64.u32 	%rd287, %r84;
$L__BB0_60:
	setp.eq.s32 	%p30, %r15, 2;
	@%p30 bra 	$L__BB0_69;
	add.s32 	%r85, %r123, -2;
	cvt.u64.u32 	%rd213, %r85;
	add.s64 	%rd214, %rd213, %rd8;
	mul.lo.s64 	%rd215, %rd214, 24;
	add.s64 	%rd94, %rd2, %rd215;
	ld.global.u64 	%rd95, [%rd94];
	or.b64  	%rd216, %rd287, %rd95;
	and.b64  	%rd217, %rd216, -4294967296;
	setp.eq.s64 	%p31, %rd217, 0;
	@%p31 bra 	$L__BB0_63;
	rem.u64 	%rd285, %rd287, %rd95;
	bra.uni 	$L__BB0_64;
$L__BB0_63:
	cvt.u32.u64 	%r86, %rd95;
	cvt.u32.u64 	%r87, %rd287;
	rem.u32 	%r88, %r87, %r86;
	cvt.u64.u32 	%rd285, %r88;
$L__BB0_64:
	ld.global.u64 	%rd99, [%rd94+16];
	setp.eq.s64 	%p32, %rd99, 0;
	@%p32 bra 	$L__BB0_66;
	cvta.to.global.u64 	%rd218, %rd99;
	shl.b64 	%rd219, %rd285, 3;
	add.s64 	%rd220, %rd218, %rd219;
	ld.global.u64 	%rd285, [%rd220];
$L__BB0_66:
	or.b64  	%rd259, %rd287, %rd95;
	and.b64  	%rd258, %rd259, -4294967296;
	setp.eq.s64 	%p63, %rd258, 0;
	ld.global.u64 	%rd221, [%rd94+8];
	mul.lo.s64 	%rd222, %rd221, %rd285;
	add.s64 	%rd286, %rd222, %rd286;
	@%p63 bra 	$L__BB0_68;
	div.u64 	%rd287, %rd287, %rd95;
	bra.uni 	$L__BB0_69;
$L__BB0_68:
	cvt.u32.u64 	%r89, %rd95;
	cvt.u32.u64 	%r90, %rd287;
	div.u32 	%r91, %r90, %r89;
	cvt.u64.u32 	%rd287, %r91;
$L__BB0_69:
	ld.global.u64 	%rd107, [%rd12+8];
	setp.eq.s64 	%p34, %rd107, 0;
	@%p34 bra 	$L__BB0_71;
	cvta.to.global.u64 	%rd225, %rd107;
	shl.b64 	%rd226, %rd287, 3;
	add.s64 	%rd227, %rd225, %rd226;
	ld.global.u64 	%rd287, [%rd227];
$L__BB0_71:
	ld.global.u64 	%rd228, [%rd12];
	mul.lo.s64 	%rd229, %rd228, %rd287;
	add.s64 	%rd230, %rd229, %rd286;
	add.s64 	%rd231, %rd230, %rd5;
	add.s64 	%rd232, %rd261, %rd6;
	setp.eq.s32 	%p35, %r25, 0;
	selp.b64 	%rd110, %rd231, %rd232, %p35;
	selp.b64 	%rd111, %rd232, %rd231, %p35;
	setp.gt.s32 	%p36, %r12, 2;
	@%p36 bra 	$L__BB0_74;
	setp.eq.s32 	%p39, %r12, 0;
	@%p39 bra 	$L__BB0_76;
	setp.eq.s32 	%p40, %r12, 1;
	@%p40 bra 	$L__BB0_77;
	bra.uni 	$L__BB0_80;
$L__BB0_77:
	ld.u32 	%r92, [%rd110];
	st.u32 	[%rd111], %r92;
	bra.uni 	$L__BB0_81;
$L__BB0_74:
	setp.eq.s32 	%p37, %r12, 3;
	@%p37 bra 	$L__BB0_78;
	setp.eq.s32 	%p38, %r12, 7;
	@%p38 bra 	$L__BB0_79;
	bra.uni 	$L__BB0_80;
$L__BB0_79:
	ld.v4.u32 	{%r93, %r94, %r95, %r96}, [%rd110];
	st.v4.u32 	[%rd111], {%r93, %r94, %r95, %r96};
	bra.uni 	$L__BB0_81;
$L__BB0_76:
	ld.u16 	%rs1, [%rd110];
	st.u16 	[%rd111], %rs1;
	bra.uni 	$L__BB0_81;
$L__BB0_78:
	ld.u64 	%rd233, [%rd110];
	st.u64 	[%rd111], %rd233;
	bra.uni 	$L__BB0_81;
$L__BB0_80:
	ld.u8 	%rs2, [%rd110];
	st.u8 	[%rd111], %rs2;
$L__BB0_81:
	add.s64 	%rd261, %rd261, %rd11;
	setp.lt.u64 	%p41, %rd261, %rd9;
	@%p41 bra 	$L__BB0_8;
	bra.uni 	$L__BB0_108;
$L__BB0_97:
	add.s64 	%rd242, %rd261, %rd7;
	add.s64 	%rd243, %rd242, %rd5;
	add.s64 	%rd244, %rd261, %rd6;
	setp.eq.s32 	%p50, %r25, 0;
	selp.b64 	%rd122, %rd243, %rd244, %p50;
	selp.b64 	%rd123, %rd244, %rd243, %p50;
	setp.gt.s32 	%p51, %r12, 2;
	@%p51 bra 	$L__BB0_100;
	setp.eq.s32 	%p54, %r12, 0;
	@%p54 bra 	$L__BB0_102;
	setp.eq.s32 	%p55, %r12, 1;
	@%p55 bra 	$L__BB0_103;
	bra.uni 	$L__BB0_106;
$L__BB0_103:
	ld.u32 	%r110, [%rd122];
	st.u32 	[%rd123], %r110;
	bra.uni 	$L__BB0_107;
$L__BB0_100:
	setp.eq.s32 	%p52, %r12, 3;
	@%p52 bra 	$L__BB0_104;
	setp.eq.s32 	%p53, %r12, 7;
	@%p53 bra 	$L__BB0_105;
	bra.uni 	$L__BB0_106;
$L__BB0_105:
	ld.v4.u32 	{%r111, %r112, %r113, %r114}, [%rd122];
	st.v4.u32 	[%rd123], {%r111, %r112, %r113, %r114};
	bra.uni 	$L__BB0_107;
$L__BB0_102:
	ld.u16 	%rs5, [%rd122];
	st.u16 	[%rd123], %rs5;
	bra.uni 	$L__BB0_107;
$L__BB0_104:
	ld.u64 	%rd245, [%rd122];
	st.u64 	[%rd123], %rd245;
	bra.uni 	$L__BB0_107;
$L__BB0_106:
	ld.u8 	%rs6, [%rd122];
	st.u8 	[%rd123], %rs6;
$L__BB0_107:
	add.s64 	%rd261, %rd261, %rd11;
	setp.lt.u64 	%p56, %rd261, %rd9;
	@%p56 bra 	$L__BB0_97;
	bra.uni 	$L__BB0_108;
$L__BB0_83:
	add.s64 	%rd290, %rd261, %rd7;
	ld.global.u64 	%rd115, [%rd12+8];
	setp.eq.s64 	%p42, %rd115, 0;
	@%p42 bra 	$L__BB0_85;
	cvta.to.global.u64 	%rd234, %rd115;
	shl.b64 	%rd235, %rd290, 3;
	add.s64 	%rd236, %rd234, %rd235;
	ld.global.u64 	%rd290, [%rd236];
$L__BB0_85:
	ld.global.u64 	%rd237, [%rd12];
	mul.lo.s64 	%rd238, %rd237, %rd290;
	add.s64 	%rd239, %rd238, %rd5;
	add.s64 	%rd240, %rd261, %rd6;
	setp.eq.s32 	%p43, %r25, 0;
	selp.b64 	%rd118, %rd239, %rd240, %p43;
	selp.b64 	%rd119, %rd240, %rd239, %p43;
	setp.gt.s32 	%p44, %r12, 2;
	@%p44 bra 	$L__BB0_88;
	setp.eq.s32 	%p47, %r12, 0;
	@%p47 bra 	$L__BB0_90;
	setp.eq.s32 	%p48, %r12, 1;
	@%p48 bra 	$L__BB0_91;
	bra.uni 	$L__BB0_94;
$L__BB0_91:
	ld.u32 	%r101, [%rd118];
	st.u32 	[%rd119], %r101;
	bra.uni 	$L__BB0_95;
$L__BB0_88:
	setp.eq.s32 	%p45, %r12, 3;
	@%p45 bra 	$L__BB0_92;
	setp.eq.s32 	%p46, %r12, 7;
	@%p46 bra 	$L__BB0_93;
	bra.uni 	$L__BB0_94;
$L__BB0_93:
	ld.v4.u32 	{%r102, %r103, %r104, %r105}, [%rd118];
	st.v4.u32 	[%rd119], {%r102, %r103, %r104, %r105};
	bra.uni 	$L__BB0_95;
$L__BB0_90:
	ld.u16 	%rs3, [%rd118];
	st.u16 	[%rd119], %rs3;
	bra.uni 	$L__BB0_95;
$L__BB0_92:
	ld.u64 	%rd241, [%rd118];
	st.u64 	[%rd119], %rd241;
	bra.uni 	$L__BB0_95;
$L__BB0_94:
	ld.u8 	%rs4, [%rd118];
	st.u8 	[%rd119], %rs4;
$L__BB0_95:
	add.s64 	%rd261, %rd261, %rd11;
	setp.lt.u64 	%p49, %rd261, %rd9;
	@%p49 bra 	$L__BB0_83;
$L__BB0_108:
	ret;
}
)ptx"
